"""The declarations of the eleven CudnnRNN ops."""

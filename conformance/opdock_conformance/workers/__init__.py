"""Worker processes, so that a kernel which crashes or hangs takes only its own case down."""

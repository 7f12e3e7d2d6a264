"""Saves the last step of a detector as the SavedModel `detector`, which TFLite gets wrong."""

import tensorflow as tf


class Detector(tf.Module):
    @tf.function(input_signature=[tf.TensorSpec([12, 4]), tf.TensorSpec([12])], autograph=False)
    def detect(self, boxes, logits):
        scores = tf.sigmoid(logits)
        kept = tf.image.non_max_suppression(boxes, scores, 20, score_threshold=0.5, name="nms")
        return {"boxes": tf.gather(boxes, kept)}


if __name__ == "__main__":
    detector = Detector()
    tf.saved_model.save(detector, "detector", detector.detect)
    print("Wrote detector/")

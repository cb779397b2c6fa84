"""An ordinary loop where its first iteration is replayed: on a wafer, and as `strict` judges it."""

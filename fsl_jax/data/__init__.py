"""Files -> one uint8 table per split -> episodes -> augmented images."""

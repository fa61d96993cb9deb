"""Each elementwise family's ops in plain torch."""

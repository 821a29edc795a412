"""Loading and running Hugging Face models, and the pictures and videos that they take and give."""

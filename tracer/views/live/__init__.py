"""The interactive views, on Textual."""

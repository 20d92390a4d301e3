"""Templates, styles and page scripts of the console."""

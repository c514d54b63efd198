"""The Gradio apps. Each is copied unchanged into a Space as its app.py."""

"""The CLM server: gateway, console and worker supervision."""

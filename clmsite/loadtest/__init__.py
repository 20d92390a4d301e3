"""Traffic of the project's own, sent over HTTP as a client would: load tests and the demo."""

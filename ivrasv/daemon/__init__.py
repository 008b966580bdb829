"""The daemon process, which connects call legs, dialogs, the verification service and the HTTP server."""

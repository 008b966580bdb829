"""The IVR dialogs, as state machines that turn events into actions. They use no socket and no clock."""

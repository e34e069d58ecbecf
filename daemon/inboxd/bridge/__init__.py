"""A team on several machines, over NATS JetStream.

Mail for a remote member is written to its local inbox as ever. `outbound` consumes it into the
stream, and the other machine's `inbound` appends it to the real inbox.
"""

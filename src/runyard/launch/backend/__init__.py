"""What the backends share: the interface, the queue, cancelling, requeueing and waiting."""

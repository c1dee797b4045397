"""One supervisor for each host. It never imports torch."""

"""Host files, node lists, and which of their hosts to use."""

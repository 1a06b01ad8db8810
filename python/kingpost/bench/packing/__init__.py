"""What lossless packing gains on slow links."""

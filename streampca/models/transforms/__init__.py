"""What a fitted model does to each block of data: scores, reconstructions, distances and statistics."""

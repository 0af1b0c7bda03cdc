"""PCA of samples that are joined with those before them: extended EOFs, multichannel SSA, dynamic PCA."""

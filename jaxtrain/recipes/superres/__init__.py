"""Super-resolution of scans and photographs, guided by a critic (Li et al., 2022)."""

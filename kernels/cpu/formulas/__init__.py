"""What the pointwise and reduction engines share: formulas as machine code, block by block."""

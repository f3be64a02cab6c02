"""Contractions on Intel's AMX, which multiplies matrices of 16 x 16 words. A word holds four bytes or two bfloat16.

It has eight registers for those. Four hold the sums of a tile of 32 rows and 32 columns, two the tile's rows and two
its columns, for one *chunk* of the depth: as many steps as fit in 16 words.

    for segment of the depth:
        copy the task's rows into matrices                                           (matrices.py)
        for panel, for tile in the block:                                            (lowering.py)
            for chunk of the segment: tile += a[rows, chunk] * panel[chunk]
            store the tile's sums, and run the epilogue from there

AMX has no float32. But a float32 is exactly the sum of three bfloat16, which hold eight of its 24 bits each:

    a * b  =  (a0 + a1 + a2) * (b0 + b1 + b2)  ~  a0*b0 + a0*b1 + a1*b0 + a0*b2 + a1*b1 + a2*b0

The three other terms are together below 2**-21 of the product, and are zero whenever that fits in a float32. AMX
does sixteen times the work of the FMA units in a cycle, so six products are still faster than one. The weights are
packed as for the FMA units, and split as they are read.
"""

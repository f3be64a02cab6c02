"""A list of (key, place) pairs in a thread's scratch memory, and the loops that sort it by its integer keys.

The sort is stable, and is made of one kind of pass, which deals the pairs out to buckets. A long list takes a pass for
each byte of its keys, the lowest first: a radix sort. A short one takes a single pass, in which a pair's bucket is the
number of smaller keys, which vectors count quickly.
"""

from collections.abc import Callable

from burnish.compiler.ir.expr import FALSE, Expr, cast, const, op, value_of
from burnish.compiler.ir.index import Index, ceil_div, nonnegative
from burnish.compiler.ir.loops import Local
from burnish.compiler.ir.scalars import INT32, INT64, UINT8, DType
from burnish.compiler.schedule.builder import LoopBuilder, lane_of

BUCKETS = 256
COUNTED_PER_LANE, LEAST_COUNTED = 10, 40  # the list's length up to which counting beats the radix sort


class PairList:
    """Holds up to `capacity` pairs. Each array has a second half, and the passes go from one half to the other."""

    def __init__(self, code: LoopBuilder, capacity: Index, dtype: DType, lanes: int) -> None:
        self.code, self.capacity, self.lanes = code, capacity, lanes
        self.keys = code.scratch(2 * capacity + lanes, dtype)  # a vector may read past the last key
        self.places = code.scratch(2 * capacity, INT64)
        self._starts = code.scratch(BUCKETS, INT64)  # where each bucket's next pair goes

    def sort(self, length: Index, needed: Index) -> None:
        """Sort the first `length` pairs. Afterwards only the first `needed` of them are there."""
        code = self.code
        most_counted = min(max(COUNTED_PER_LANE * self.lanes, LEAST_COUNTED), BUCKETS)
        is_long = FALSE if nonnegative(most_counted - self.capacity) else value_of(length) > most_counted
        half = code.local(value_of(0))  # where the half starts that has the pairs
        for by_radix in code.either(is_long):
            if by_radix:
                self._sort_by_bytes(length, half)
            else:
                self._sort_by_counting(length, most_counted)
                code.assign(half, value_of(self.capacity))
        for _ in code.when(half > 0):
            for n in code.loop(self.capacity, 0, needed):
                for array in (self.keys, self.places):
                    code.store(array, n, array[self.capacity + n])

    def _sort_by_counting(self, length: Index, most: int) -> None:
        code, keys, lanes = self.code, self.keys, self.lanes
        ranks = code.scratch(most + lanes, INT32)
        for vector in code.loop(ceil_div(most, lanes), 0, ceil_div(length, lanes)):
            tile = vector * lanes + lane_of(lanes)
            own, smaller = code.local(keys[tile]), code.local(const(0, INT32), lanes)
            for n in code.loop(most, 0, length):
                code.assign(smaller, smaller + cast(keys[n] < own, INT32))
            code.store(ranks, tile, smaller)
            code.store(self._starts, tile, value_of(tile))
        self._deal(length, 0, self.capacity, lambda n: ranks[n])

    def _sort_by_bytes(self, length: Index, half: Local) -> None:
        """Sort by the keys' excess over the least, whose upper bytes are often all zero and then need no pass."""
        code, keys, starts = self.code, self.keys, self._starts
        least, greatest = code.local(keys[0]), code.local(keys[0])
        for n in code.loop(self.capacity, 1, length):
            code.assign(least, op("min", least, keys[n]))
            code.assign(greatest, op("max", greatest, keys[n]))
        for byte in code.loop(keys.dtype.itemsize):
            shift = cast(value_of(8 * byte), keys.dtype)
            for _ in code.when(~op("eq", op("shr", greatest - least, shift), 0)):
                source = code.index(half, self.capacity + 1)

                def digit(n: Index, source: Index = source, shift: Expr = shift) -> Expr:
                    return cast(op("shr", keys[source + n] - least, shift), UINT8)

                for tile in code.tiles(BUCKETS, self.lanes, 1):
                    code.store(starts, tile[0], value_of(0))
                for n in code.loop(self.capacity, 0, length):
                    bucket = code.index(digit(n), BUCKETS)
                    code.store(starts, bucket, starts[bucket] + 1)
                total = code.local(value_of(0))
                for bucket in code.loop(BUCKETS):
                    size = code.local(starts[bucket])
                    code.store(starts, bucket, total)
                    code.assign(total, total + size)
                self._deal(length, source, self.capacity - source, digit)
                code.assign(half, value_of(self.capacity - source))

    def _deal(self, length: Index, source: Index, target: Index, bucket_of: Callable[[Index], Expr]) -> None:
        """Move each pair, in order, from the half at `source` to the end of its bucket in the half at `target`."""
        code = self.code
        for n in code.loop(self.capacity, 0, length):
            bucket = code.index(bucket_of(n), BUCKETS)
            slot = code.index(self._starts[bucket], self.capacity)
            code.store(self._starts, bucket, value_of(slot + 1))
            for array in (self.keys, self.places):
                code.store(array, target + slot, array[source + n])

"""Share out the memory that requests and replies may take at one time."""

from collections import Counter

from symserve.errors import OverloadError

#: Anything this small is never refused for memory. The limit on connections bounds it instead.
UNCOUNTED_BYTES = 16 << 10


class Budget:
    """A model may hold only as much as it leaves free, so there is always room for another."""

    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._claims: dict[object, tuple[str, int]] = {}
        self._by_model: Counter[str] = Counter()
        #: The claims that are large enough to fill a model's share alone. There are only a few.
        self._large: set[object] = set()

    def hold(self, holder: object, model: str, size: int, *, admitted: bool) -> None:
        """Make `holder`'s claim this large. If there is no room, it loses what it had.

        Work that has been `admitted` may take three times what it leaves free, since refusing it
        wastes more. A model's only request always goes on, and counts as half the limit at most.
        """
        before = self.release(holder)
        if size <= UNCOUNTED_BYTES:
            return
        size, others = min(size, self.limit // 2), self._by_model[model]
        left, is_large = self.limit - self.used - size, size > self.limit // 8
        if not others:
            fits = admitted or left >= 0
        else:
            if self._large and not is_large:  # one large upload must not shut out the rest
                large = map(self._claims.__getitem__, self._large)
                others -= max(held if owner == model else 0 for owner, held in large)
            fits = others + size <= left * (3 if admitted else 1)
        if not fits and size > before:
            raise OverloadError("the server holds too many bytes for other requests just now")
        self._claims[holder] = model, size
        self._by_model[model] += size
        self.used += size
        if is_large:
            self._large.add(holder)

    def release(self, holder: object) -> int:
        model, size = self._claims.pop(holder, ("", 0))
        if size:
            self._large.discard(holder)
            self.used -= size
            self._by_model[model] -= size
            if not self._by_model[model]:
                del self._by_model[model]
        return size

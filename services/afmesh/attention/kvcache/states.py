"""The slots of recurrent layers' states.

A discarded step may have ruined the state that it wrote. So a step writes over the state that it reads only if the
sequence has an earlier one in the same page to go back to. Going back then rewrites no page that others could share.
A decoding sequence thus holds two states, and the state at a page's end is never changed: the prefix cache can have it.
"""

from afmesh.attention.kvcache.bounded import Bounded
from afmesh.attention.kvcache.holder import Holder, State
from afmesh.spec.sizes import PAGE

_WORTH_A_STEP = 4 * PAGE  # a prompt is cut at a checkpoint only if that lies so far past its cached prefix


class States(Bounded):
    def longest_hit(self, holder: Holder, pages: int) -> int:
        while pages and self.pool.lookup(holder.page_hash(pages - 1)) is None:
            pages -= 1
        return pages

    def admit(self, holder: Holder, hit: int) -> bool:
        shared = self.pool.prefix([holder.page_hash(hit - 1)] if hit else [])
        if (slots := self.pool.allocate(shared, 1)) is None:
            return False
        self.pool.release(slots[-1:])  # its first step takes that again
        holder.states = [State(hit * PAGE, shared[0] if hit else -1)]
        holder.checkpoints = tuple(at for at in holder.checkpoints if not 0 < at - hit * PAGE < _WORTH_A_STEP)
        return True

    def extend(self, holder: Holder, start: int, size: int, spare: int) -> int:
        states = holder.states
        if size == 1 and len(states) > 1 and states[-2].position >= start - start % PAGE:
            holder.read_slot, states[-1] = states[-1].slot, State(start + 1, states[-1].slot)
            return 1
        if not (fresh := self.pool.allocate((), 1)):
            return 0
        size = min([size, *(position - start for position in holder.checkpoints if position > start)])
        holder.read_slot = states[-1].slot
        states.append(State(start + size, fresh[0]))
        return size

    def slots(self, holder: Holder) -> tuple[int, int]:
        return holder.read_slot, holder.states[-1].slot

    def cache(self, holder: Holder, pages: range, computed: int) -> None:
        if not computed % PAGE:
            slot = next(state.slot for state in holder.states if state.position == computed)
            self.pool.cache(slot, holder.page_hash(pages[-1]))

    def trim(self, holder: Holder, computed: int) -> None:
        states, page_start = holder.states, computed - computed % PAGE
        while (
            len(states) > 1 and states[1].position <= computed and (len(states) > 2 or states[0].position < page_start)
        ):
            self._let_go(oldest := states.pop(0), evict_first=oldest.position not in holder.checkpoints)

    def rewind(self, holder: Holder, computed: int) -> int:
        while holder.states[-1].position > computed:
            self._let_go(holder.states.pop())
        return holder.states[-1].position

    def release(self, holder: Holder) -> None:
        while holder.states:
            self._let_go(holder.states.pop())

    def _let_go(self, state: State, evict_first: bool = False) -> None:
        if state.slot >= 0:
            self.pool.release([state.slot], evict_first)

"""The kernels of test_triton.py, which test_kernels.py also compiles without a GPU."""

import triton.language as tl

import pyshmem.triton as pt


@pt.jit
def ring(ctx, inbox, arrived, doubled, count, BLOCK: tl.constexpr):
    program, me = tl.program_id(0), pt.my_pe(ctx)
    right, i = (me + 1) % pt.n_pes(ctx), program * BLOCK + tl.arange(0, BLOCK)
    pt.store(ctx, inbox + i, (i + me) % 61, right, mask=i < count)
    pt.fence(ctx)
    pt.signal(ctx, arrived, 1, pt.SIGNAL_ADD, right)
    if pt.wait_until(ctx, arrived, pt.CMP_GE, tl.num_programs(0)):
        mirrored = tl.num_programs(0) * BLOCK - 1 - i
        tl.store(doubled + mirrored, 2 * tl.load(inbox + mirrored))


@pt.jit
def scatter(ctx, table, places, pes, values, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    place = tl.load(places + i)
    pt.store(ctx, table + place, tl.load(values + i), tl.load(pes + i), mask=place >= 0)
    pt.barrier_all(ctx)
    tl.store(values + i, pt.load(ctx, table + place, tl.load(pes + i), mask=place >= 0, other=-3) + 1)


@pt.jit
def copy_tile(ctx, target, source, stride, pe, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    at = tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :]
    pt.store(ctx, target + at, pt.load(ctx, source + at, pe), pe)
    pt.store(ctx, target + COLUMNS, pt.load(ctx, source + COLUMNS, pe), pe)


@pt.jit
def copy_block(ctx, target, source, places, loaded, pe, SHAPE: tl.constexpr):
    """Element i of the block is at `places[i]` in both arrays, or is masked if that is negative."""
    i = tl.reshape(tl.arange(0, SHAPE[0] * SHAPE[1] * SHAPE[2]), SHAPE)
    place = tl.load(places + i)
    values = pt.load(ctx, source + place, pe, mask=place >= 0, other=-3)
    tl.store(loaded + i, values)
    pt.store(ctx, target + place, values + 1, pe, mask=place >= 0)


@pt.jit
def copy_tiles(
    ctx, target, source, width, height, pe, ROWS: tl.constexpr, COLUMNS: tl.constexpr, GET: tl.constexpr
):
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = rows * width + columns, (rows < height) & (columns < width)
    if GET:
        tl.store(target + at, pt.load(ctx, source + at, pe, inside), inside)
    else:
        pt.store(ctx, target + at, tl.load(source + at, inside), pe, inside)


@pt.jit
def announce_rows(ctx, inbox, arrived, sums, turn, right, N: tl.constexpr):
    """Each program puts two rows, and adds up those that the same program of the left PE puts."""
    program = tl.program_id(0)
    row = inbox + 2 * N * program + tl.arange(0, N)
    pt.store(ctx, row, turn + program, right)
    pt.store(ctx, row + N, turn, right)
    pt.fence(ctx)
    pt.signal(ctx, arrived + program, turn, pt.SIGNAL_SET, right)
    pt.wait_until(ctx, arrived + program, pt.CMP_GE, turn)
    tl.store(sums + program, tl.sum(tl.load(row) + tl.load(row + N)))


@pt.jit
def relay_by_descriptors(ctx, inbox, outbox, arrived, seen, right, rounds, SIDE: tl.constexpr):
    """In each round, a tile is stored locally, put to the right, and loaded there."""
    sent = tl.make_tensor_descriptor(outbox, [SIDE, SIDE], [SIDE, 1], [SIDE, SIDE])
    received = tl.make_tensor_descriptor(inbox, [SIDE, SIDE], [SIDE, 1], [SIDE, SIDE])
    for turn in range(1, rounds + 1):
        sent.store([0, 0], tl.full((SIDE, SIDE), turn, tl.int32))
        pt.put_signal(ctx, inbox, outbox, SIDE * SIDE, arrived, turn, pt.SIGNAL_SET, right)
        pt.wait_until(ctx, arrived, pt.CMP_GE, turn)
        tl.store(seen + turn - 1, tl.sum(received.load([0, 0])))
        pt.barrier_all(ctx)


@pt.jit
def transfer(ctx, rows, arrived, results, count, right):
    """Row 0 goes to the right as rows 1 and 2, and comes back as row 3."""
    pt.put(ctx, rows + count, rows, count, right)
    pt.fence(ctx)
    pt.put_signal_nbi(ctx, rows + 2 * count, rows, count, arrived, 5, pt.SIGNAL_SET, right)
    pt.quiet(ctx)
    pt.get(ctx, rows + 3 * count, rows + count, count, right)
    while not pt.test(ctx, arrived, "==", 5) and pt.ok(ctx):
        pass
    tl.store(results, tl.load(rows + 3 * count - 1))
    tl.store(results + 1, tl.load(rows + 4 * count - 1))


@pt.jit
def update(ctx, table, values, old, pe, count, BLOCK: tl.constexpr):
    """Row r is for the r-th of atomics.UPDATES."""
    i = tl.arange(0, BLOCK)
    some = i < count
    tl.store(old + i, pt.atomic_swap(ctx, table + i, tl.load(values + i), pe, some))
    i += BLOCK
    tl.store(old + i, pt.atomic_fetch_add(ctx, table + i, tl.load(values + i), pe, some))
    i += BLOCK
    pt.atomic_min(ctx, table + i, tl.load(values + i), pe, some)
    i += BLOCK
    pt.atomic_max(ctx, table + i, tl.load(values + i), pe, some)
    if table.dtype.element_ty.is_int():
        pt.atomic_and(ctx, table + i + BLOCK, tl.load(values + i + BLOCK), pe, some)
        pt.atomic_or(ctx, table + i + 2 * BLOCK, tl.load(values + i + 2 * BLOCK), pe, some)
        pt.atomic_xor(ctx, table + i + 3 * BLOCK, tl.load(values + i + 3 * BLOCK), pe, some)


@pt.jit
def take_tickets(ctx, counters, owners, tickets, BLOCK: tl.constexpr):
    """A block this small is held by several threads, and must still count once."""
    i, number = tl.arange(0, BLOCK), pt.my_pe(ctx) * tl.num_programs(0) + tl.program_id(0)
    mine = tickets + tl.program_id(0) * (2 * BLOCK + 1)
    tl.store(mine + i, pt.atomic_fetch_add(ctx, counters + i * 0, 1, 0))
    tl.store(mine + BLOCK + i, pt.atomic_compare_swap(ctx, owners + i, 0, number + 1, 0, mask=i > 0))
    tl.store(mine + 2 * BLOCK, pt.atomic_fetch_add(ctx, counters + 1, 1, 0))


@pt.jit
def store_one(ctx, pointer, pe):
    pt.store(ctx, pointer + tl.arange(0, 4), 1, pe)


@pt.jit
def wait(ctx, word, met):
    tl.store(met, pt.wait_until(ctx, word, pt.CMP_GT, tl.program_id(0)).to(tl.int64))


@pt.jit
def store_and_test(ctx, words, value, pe):
    pt.store(ctx, words[0], value, pe)
    pt.quiet(ctx)
    tl.store(words[1], pt.test(ctx, words[0], "==", value))


@pt.jit
def copy_some(ctx, target, source: tl.const, pe):
    i = tl.arange(0, 4)
    pt.store(ctx, target + i, pt.load(ctx, source + i, pe, mask=i < 3, other=6), pe)


@pt.jit
def meet(ctx, count, seen, POLL: tl.constexpr):
    """Each program spins, in its own way, until all have started."""
    me, now = pt.my_pe(ctx), 0
    tl.atomic_add(count, 1)
    for _ in range(1000):
        if now < tl.num_programs(0):
            if POLL == "tl.load":
                now = tl.load(count, volatile=True)
            elif POLL == "tl.atomic_cas":
                now = tl.atomic_cas(count, 0, 0)
            else:
                now = pt.load(ctx, count, me)
    tl.store(seen + tl.program_id(0), now)


@pt.jit
def poll_by_loads(ctx, flags, turns, pe, BLOCK: tl.constexpr):
    """Every thread notes how many turns the loop took."""
    count = 0
    if BLOCK == 1:
        while pt.load(ctx, flags, pe) == 0 and pt.ok(ctx):
            count += 1
    else:
        while tl.min(pt.load(ctx, flags + tl.arange(0, BLOCK), pe)) == 0 and pt.ok(ctx):
            count += 1
    tl.store(turns + tl.arange(0, 256), count)


@pt.jit
def poll_plainly(ctx, flag):
    while tl.load(flag) == 0:
        pass


@pt.jit
def answer_during_a_barrier(ctx, asked, answered):
    """PE 1 comes to the barrier only once another program of PE 0 has answered it."""
    me = pt.my_pe(ctx)
    if tl.program_id(0) == 0:
        if me == 1:
            pt.signal(ctx, asked, 1, pt.SIGNAL_ADD, 0)
            pt.wait_until(ctx, answered, pt.CMP_GE, 1)
        pt.barrier_all(ctx)
    elif me == 0:
        pt.wait_until(ctx, asked, pt.CMP_GE, 1)
        pt.signal(ctx, answered, 1, pt.SIGNAL_ADD, 1)


@pt.jit
def multiply_as_they_arrive(ctx, a, b, c, arrived, steps, WAIT: tl.constexpr):
    at, total = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :], tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        if WAIT:
            pt.wait_until(ctx, arrived, pt.CMP_GT, step)
        total = tl.dot(tl.load(a + step * 4096 + at), tl.load(b + step * 4096 + at), total)
    tl.store(c + at, total)


@pt.jit
def specialized(ctx, a, b, c, size):
    rows = tl.make_tensor_descriptor(a, [size, size], [size, 1], [128, 64])
    columns = tl.make_tensor_descriptor(b, [size, size], [size, 1], [128, 64])
    product = tl.make_tensor_descriptor(c, [size, size], [size, 1], [128, 128])
    i, j, total = 128 * tl.program_id(0), 128 * tl.program_id(1), tl.zeros((128, 128), tl.float32)
    for k in tl.range(0, size, 64, warp_specialize=True):
        total = tl.dot(rows.load([i, k]), columns.load([j, k]).T, total)
    product.store([i, j], total.to(tl.float16))
    pt.fence(ctx)

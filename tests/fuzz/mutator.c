/* Aims libFuzzer's mutations. Left to itself it mostly breaks the JSON or a separator, or shifts all that
 * follows, so that the input is refused before its offsets are used. */
#include <stdlib.h>

#include "common/util.h"
#include "tests/fuzz/fuzz.h"

#define MOST_PIECES 64
#define WINDOW_BYTES 16

size_t LLVMFuzzerMutate(uint8_t *data, size_t bytes, size_t room_bytes);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t room_bytes, unsigned seed);

static size_t below(size_t limit, unsigned *seed) {
    return (size_t)rand_r(seed) % limit;
}

/* Any piece that is not empty, but more seldom the first, which mostly only says how to read the rest. */
static struct cursor piece_choose(struct cursor input, unsigned *seed) {
    struct cursor pieces[MOST_PIECES] = {input};
    size_t count = 0;
    while (input.left_bytes && count < MOST_PIECES) {
        pieces[count] = fuzz_piece(&input);
        count += pieces[count].left_bytes > 0;
    }
    return count > 1 && below(8, seed) ? pieces[1 + below(count - 1, seed)] : pieces[0];
}

/* Keeps the length, and favours the start, where headers lie. */
static void window_mutate(uint8_t *piece, size_t bytes, unsigned *seed) {
    size_t start = below(below(2, seed) ? bytes : 1 + below(bytes, seed), seed);
    size_t window_bytes = min_u64(1 + below(WINDOW_BYTES, seed), bytes - start);
    LLVMFuzzerMutate(piece + start, window_bytes, window_bytes);
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t room_bytes, unsigned seed) {
    struct cursor piece = piece_choose((struct cursor){data, bytes}, &seed);
    size_t way = below(8, &seed);
    if (way == 0 || !piece.left_bytes || bytes > room_bytes)
        return LLVMFuzzerMutate(data, bytes, room_bytes);
    uint8_t *start = data + (piece.next - data);
    if (way > 3) {
        window_mutate(start, piece.left_bytes, &seed);
        return bytes;
    }
    /* What follows the piece waits at the end of the room. */
    size_t head_bytes = (size_t)(start - data), tail_bytes = bytes - head_bytes - piece.left_bytes;
    uint8_t *tail = memmove(data + room_bytes - tail_bytes, start + piece.left_bytes, tail_bytes);
    size_t piece_bytes = LLVMFuzzerMutate(start, piece.left_bytes, (size_t)(tail - start));
    memmove(start + piece_bytes, tail, tail_bytes);
    return head_bytes + piece_bytes + tail_bytes;
}

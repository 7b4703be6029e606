/* Each look-up waits for the one before, which leaves most of a core idle. So several scouts walk parts of
 * the data side by side. They start in the middle of codes, but Huffman codes fall back into step by
 * themselves. The true walk then jumps ahead along a scout's trail wherever it stands exactly where that
 * scout stood. */
#include "daemon/produce/huffman.h"

#include <assert.h>
#include <endian.h>
#include <stdlib.h>

#include "common/util.h"

#define WINDOW_BITS 11U
#define WINDOWS (1U << WINDOW_BITS)

/* A block has two parts, its DC code and its AC codes. A state is PART times the number of parts that have
 * ended, plus the number of the block's values so far. */
#define PART 256U

#define UNROLLED _Pragma("GCC unroll 32")
#define SCOUTS 6U
#define STEPS_A_LOAD 3U /* A load gives 57 bits, and a step within a window takes at most 22. */
#define ROUND_LOADS 32U /* After so many, a scout leaves a mark. */
#define ROUND_STEPS (ROUND_LOADS * STEPS_A_LOAD)
#define MOST_MARKS 512U
#define LEAST_SCOUTED_BITS (4 * KIB * 8) /* Falling into step takes some hundreds of bytes. */
#define MOST_SCOUTED_BITS (192 * KIB * 8)

static_assert(ROUND_STEPS * (PROTO_LONGEST_CODE + 11) / 8 + 16 < HUFFMAN_OVERRUN_BYTES,
              "a round stays within it");

/* What one or more codes and their values take, and what they do to the state: add, then mask. A step of no
 * bits is none. It adds PROTO_BLOCK_VALUES, so that it looks like one that overfills the block. */
struct step {
    uint8_t bits;
    uint16_t add;
    int8_t mask;
};

#define NO_STEP ((struct step){0, PROTO_BLOCK_VALUES, -1})

struct table {
    /* By the next bits: the step of all the codes that lie within them, as what it adds to a place. */
    uint32_t adds[WINDOWS];
    int8_t masks[WINDOWS];
    struct step one[WINDOWS]; /* That of the first code. */
    bool is_ac;
    size_t stored_bytes;
    uint8_t stored[PROTO_LONGEST_CODE + 256]; /* The count of each length, and then the symbols. */
    struct proto_huffman sorted;
};

struct mark {
    uint64_t bit, state;
};

/* A *place* is a mark in one register, for states within a round of a group's start. */
#define STATE_BITS 16U

static uint64_t place_of(struct mark mark) {
    return mark.bit << STATE_BITS | mark.state;
}

static struct mark mark_of(uint64_t place) {
    return (struct mark){place >> STATE_BITS, (uint16_t)place};
}

/* Marks that valid codes lead from each to the next. */
struct trail {
    struct mark marks[MOST_MARKS];
    unsigned count;
    bool broken; /* Since the last mark. */
};

struct huffman {
    struct table tables[2][2]; /* DC and AC, for luma and chroma. Most files have those of the last. */

    /* Of the walk at hand. */
    const uint8_t *data;
    uint64_t end_bit, group_parts;
    const struct table
        *pattern[2 * HUFFMAN_MOST_BLOCKS + ROUND_STEPS]; /* Each part's, from a group's first. */
    struct trail trails[SCOUTS];
    struct proto_mark origin, *next_mark;
    uint64_t next_mark_bit;
};

struct huffman *huffman_create(void) {
    return calloc(1, sizeof(struct huffman));
}

static struct step symbol_step(bool is_ac, unsigned code_bits, unsigned symbol) {
    unsigned zeros = symbol >> 4, value_bits = symbol & 15;
    if (!is_ac)
        return symbol <= 11 ? (struct step){code_bits + value_bits, PART + 1, -1} : NO_STEP;
    if (symbol == 0)
        return (struct step){code_bits, PART, -(int)PROTO_BLOCK_VALUES};
    bool allowed = (value_bits || zeros == 15) && value_bits <= 10;
    return allowed ? (struct step){code_bits + value_bits, zeros + 1, -1} : NO_STEP;
}

/* The step of the code at the top of `bits`, however long. */
static struct step table_search(const struct table *table, uint64_t bits) {
    const uint8_t *symbols = table->stored + PROTO_LONGEST_CODE;
    uint64_t first = 0;
    for (unsigned length = 1; length <= PROTO_LONGEST_CODE; length++) {
        uint64_t count = table->stored[length - 1], place = (bits >> (64 - length)) - first;
        if (place < count)
            return symbol_step(table->is_ac, length, symbols[place]);
        symbols += count;
        first = (first + count) << 1;
    }
    return NO_STEP;
}

/* `code_bits` has the length of each window's first code. A value's bits may lie past the window. */
static struct step steps_join(const struct table *table, const uint8_t *code_bits, unsigned window) {
    struct step all = table->one[window];
    while (all.bits < WINDOW_BITS && all.add < PROTO_BLOCK_VALUES) {
        unsigned rest = (window << all.bits) % WINDOWS;
        struct step next = table->one[rest];
        if (all.bits + code_bits[rest] > WINDOW_BITS || (all.add + next.add) & PROTO_BLOCK_VALUES)
            break;
        all = (struct step){all.bits + next.bits, all.add + next.add, next.mask};
    }
    return all;
}

static void table_sort(struct table *table) {
    unsigned code = 0, place = 0;
    for (unsigned i = 0; i < PROTO_LONGEST_CODE; i++) {
        table->sorted.offsets[i] = (uint8_t)(place - code);
        place += table->stored[i];
        code += table->stored[i];
        table->sorted.limits[i] = (uint16_t)(code << (PROTO_LONGEST_CODE - 1 - i));
        code *= 2;
    }
    memcpy(table->sorted.symbols, table->stored + PROTO_LONGEST_CODE, place);
}

static void table_build(struct table *table) {
    uint8_t code_bits[WINDOWS] = {0};
    const uint8_t *symbol = table->stored + PROTO_LONGEST_CODE;
    unsigned window = 0;
    for (unsigned length = 1; length <= WINDOW_BITS; length++) {
        for (unsigned i = 0; i < table->stored[length - 1]; i++) {
            struct step step = symbol_step(table->is_ac, length, *symbol++);
            for (unsigned end = window + (WINDOWS >> length); window < end; window++) {
                table->one[window] = step;
                code_bits[window] = (uint8_t)length;
            }
        }
    }
    while (window < WINDOWS)
        table->one[window++] = NO_STEP;
    for (window = 0; window < WINDOWS; window++) {
        struct step all = steps_join(table, code_bits, window);
        table->adds[window] = (uint32_t)place_of((struct mark){all.bits, all.add});
        table->masks[window] = all.mask;
    }
}

bool huffman_define(struct huffman *huffman, bool is_ac, bool is_chroma, struct cursor *segment) {
    const uint8_t *counts = cursor_take(segment, PROTO_LONGEST_CODE);
    if (!counts)
        return false;
    size_t symbols = 0, taken = 0; /* The second counts the longest codes that begin with one of these. */
    for (unsigned i = 0; i < PROTO_LONGEST_CODE; i++) {
        symbols += counts[i];
        taken = 2 * taken + counts[i];
    }
    const uint8_t *first = cursor_take(segment, symbols);
    if (!first || symbols > 256 || taken >= 1U << PROTO_LONGEST_CODE)
        return false;
    for (size_t i = 0; !is_ac && i < symbols; i++)
        if (first[i] > 15)
            return false;
    struct table *table = &huffman->tables[is_ac][is_chroma];
    size_t bytes = PROTO_LONGEST_CODE + symbols;
    if (table->stored_bytes != bytes || memcmp(table->stored, counts, bytes) != 0) {
        table->is_ac = is_ac;
        table->stored_bytes = bytes;
        memcpy(table->stored, counts, bytes);
        table_sort(table);
        table_build(table);
    }
    return true;
}

const struct proto_huffman *huffman_table(const struct huffman *huffman, bool is_ac, bool is_chroma) {
    return &huffman->tables[is_ac][is_chroma].sorted;
}

static inline uint64_t bits_load(const uint8_t *data, uint64_t bit) {
    uint64_t word;
    memcpy(&word, data + bit / 8, sizeof word);
    return be64toh(word) << bit % 8;
}

/* Takes one code, where a step is long, wrong or fills its block. A wrong one sets `broken`, and ends the
 * part, so that a scout can go on. */
static uint64_t code_take(const struct huffman *huffman, uint64_t place, bool *broken) {
    struct mark at = mark_of(place);
    const struct table *table = huffman->pattern[at.state / PART];
    uint64_t bits = bits_load(huffman->data, at.bit);
    struct step step = table->one[bits >> (64 - WINDOW_BITS)];
    if (!step.bits)
        step = table_search(table, bits);
    uint64_t sum = at.state + step.add;
    if (!(sum & PROTO_BLOCK_VALUES))
        return place_of((struct mark){at.bit + step.bits, sum & (uint64_t)step.mask});
    *broken |= !step.bits || sum % PART != PROTO_BLOCK_VALUES;
    return place_of(
        (struct mark){at.bit + max_u64(step.bits, 1), at.state / PART * PART + PART + !table->is_ac});
}

/* `held` has the bits from the place on. */
static inline __attribute__((always_inline)) void step_take(const struct huffman *huffman, uint64_t *place,
                                                            uint64_t *held, bool *broken) {
    const struct table *table = huffman->pattern[mark_of(*place).state / PART];
    uint64_t window = *held >> (64 - WINDOW_BITS), add = table->adds[window];
    *place += add;
    if (__builtin_expect(*place & PROTO_BLOCK_VALUES, 0)) {
        *place = code_take(huffman, *place - add, broken);
        *held = bits_load(huffman->data, mark_of(*place).bit);
        return;
    }
    *place &= (uint64_t)table->masks[window];
    *held <<= mark_of(add).bit;
}

/* The states must be within their first groups. */
static void round_run(struct huffman *huffman, struct mark scouts[SCOUTS]) {
    uint64_t places[SCOUTS], held[SCOUTS];
    UNROLLED for (unsigned i = 0; i < SCOUTS; i++) places[i] = place_of(scouts[i]);
    for (unsigned load = 0; load < ROUND_LOADS; load++) {
        UNROLLED for (unsigned i = 0; i < SCOUTS; i++) held[i] =
            bits_load(huffman->data, mark_of(places[i]).bit);
        UNROLLED for (unsigned i = 0; i < STEPS_A_LOAD * SCOUTS; i++)
            step_take(huffman, &places[i % SCOUTS], &held[i % SCOUTS], &huffman->trails[i % SCOUTS].broken);
    }
    UNROLLED for (unsigned i = 0; i < SCOUTS; i++) scouts[i] = mark_of(places[i]);
}

static uint64_t state_in_group(const struct huffman *huffman, uint64_t state) {
    return state % (huffman->group_parts * PART);
}

/* Lays trails over about so many bits. A scout that has done its part runs on the spot. */
static void scouts_run(struct huffman *huffman, struct mark from, uint64_t bits) {
    for (unsigned i = 0; i < SCOUTS; i++) {
        huffman->trails[i].marks[0] = i ? (struct mark){from.bit + bits * i / SCOUTS, 0} : from;
        huffman->trails[i].count = 1;
    }
    for (bool busy = true; busy;) {
        struct mark scouts[SCOUTS];
        for (unsigned i = 0; i < SCOUTS; i++) {
            struct trail *trail = &huffman->trails[i];
            struct mark last = trail->marks[trail->count - 1];
            scouts[i] =
                (struct mark){min_u64(last.bit, huffman->end_bit), state_in_group(huffman, last.state)};
            trail->broken = false;
        }
        round_run(huffman, scouts);
        busy = false;
        for (unsigned i = 0; i < SCOUTS; i++) {
            struct trail *trail = &huffman->trails[i];
            struct mark last = trail->marks[trail->count - 1];
            if (last.bit > huffman->end_bit || trail->count == MOST_MARKS)
                continue;
            scouts[i].state += last.state - state_in_group(huffman, last.state);
            if (trail->broken && scouts[i].bit >= from.bit + bits * (i + 1) / SCOUTS)
                continue;
            trail->count = trail->broken ? 0 : trail->count;
            trail->marks[trail->count++] = scouts[i];
            busy |= scouts[i].bit < from.bit + bits * (i + 1) / SCOUTS;
        }
    }
}

/* For a mark of the true walk. */
static void mark_offer(struct huffman *huffman, struct mark mark) {
    if (mark.bit < huffman->next_mark_bit || mark.bit > huffman->end_bit)
        return;
    uint64_t value = mark.state / PART / 2 * PROTO_BLOCK_VALUES + mark.state % PART;
    *huffman->next_mark++ =
        (struct proto_mark){huffman->origin.bit + mark.bit, huffman->origin.value + value};
    huffman->next_mark_bit = mark.bit + UINT64_C(8) * HUFFMAN_MARK_BYTES;
}

/* Steps on until it has reached the bit or the state. False if a code is wrong or the data ends. */
static bool walk_to(struct huffman *huffman, struct mark *walk, struct mark goal) {
    uint64_t group_state = huffman->group_parts * PART;
    struct mark at = {walk->bit, state_in_group(huffman, walk->state)};
    uint64_t earlier = walk->state - at.state, last_bit = min_u64(goal.bit, huffman->end_bit);
    bool broken = false;
    while (!broken && at.bit < last_bit && earlier + at.state < goal.state) {
        mark_offer(huffman, (struct mark){at.bit, earlier + at.state});
        uint64_t held = bits_load(huffman->data, at.bit), place = place_of(at);
        step_take(huffman, &place, &held, &broken);
        at = mark_of(place);
        if (at.state == group_state) {
            earlier += group_state;
            at.state = 0;
        }
    }
    *walk = (struct mark){at.bit, earlier + at.state};
    return !broken && at.bit <= huffman->end_bit && (at.bit >= goal.bit || walk->state == goal.state);
}

/* Walks to a mark that is true, and jumps to the last one before the goal. */
static bool trail_follow(struct huffman *huffman, const struct trail *trail, struct mark *walk,
                         uint64_t goal_state) {
    const struct mark *mark = trail->marks, *last = mark + trail->count - 1;
    for (; mark <= last && walk->state < goal_state; mark++) {
        if (!walk_to(huffman, walk, (struct mark){mark->bit, goal_state}))
            return false;
        if (walk->bit != mark->bit ||
            state_in_group(huffman, walk->state) != state_in_group(huffman, mark->state))
            continue;
        while (last > mark && last->state - mark->state >= goal_state - walk->state)
            last--;
        for (const struct mark *passed = mark; passed < last; passed++)
            mark_offer(huffman, (struct mark){passed->bit, walk->state + passed->state - mark->state});
        *walk = (struct mark){last->bit, walk->state + last->state - mark->state};
        break;
    }
    return walk->bit <= huffman->end_bit;
}

size_t huffman_walk(struct huffman *huffman, const struct huffman_data *data, uint64_t groups,
                    struct proto_mark **marks) {
    huffman->data = data->start;
    huffman->origin = data->origin;
    huffman->next_mark = *marks;
    huffman->next_mark_bit = 0;
    huffman->end_bit = 8 * (uint64_t)data->bytes;
    huffman->group_parts = UINT64_C(2) * data->blocks;
    for (unsigned i = 0, block = 0; i < ARRAY_COUNT(huffman->pattern); i++) {
        huffman->pattern[i] = &huffman->tables[i % 2][block >= data->luma_blocks];
        block = block + i % 2 == data->blocks ? 0 : block + i % 2;
    }
    uint64_t goal_state = groups * huffman->group_parts * PART;
    uint64_t end_state = data->groups * huffman->group_parts * PART;
    struct mark walk = {0, 0};
    for (uint64_t before = UINT64_MAX; walk.state < goal_state && walk.bit != before;) {
        double share = (double)(goal_state - walk.state) / (double)(end_state - walk.state);
        uint64_t bits = (uint64_t)(share * (double)(huffman->end_bit - walk.bit));
        if (bits < LEAST_SCOUTED_BITS)
            break;
        before = walk.bit;
        scouts_run(huffman, walk, min_u64(bits, MOST_SCOUTED_BITS));
        for (unsigned i = 0; i < SCOUTS; i++)
            if (!trail_follow(huffman, &huffman->trails[i], &walk, goal_state))
                return 0;
    }
    if (!walk_to(huffman, &walk, (struct mark){UINT64_MAX, goal_state}))
        return 0;
    *marks = huffman->next_mark;
    return div_up(walk.bit, 8);
}

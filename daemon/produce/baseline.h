/* Tells whether a file is an ordinary, undamaged baseline JPEG, and prepares the lines that are wanted for
 * the GPU. Its kernels take no other kind and report no damage, and they need to know where codes begin. So
 * this walks the Huffman codes, in a fraction of the time that decoding takes. Whatever it refuses is for
 * libjpeg to judge. */
#pragma once

#include "common/cursor.h"
#include "proto/proto.h"

struct baseline {
    struct proto_scan scan;
    size_t bytes;
};

/* One thread's memory. */
struct baseline_checker;
struct baseline_checker *baseline_checker_create(void);
void baseline_checker_destroy(struct baseline_checker *checker); /* Takes NULL. */

/* True for 8 bits in one scan, grey or YCbCr in 4:4:4, 4:2:2 or 4:2:0, with all its markers, and with good
 * data for the first `lines`, at least 1. `out` has those or a few more, unless the image has fewer. False
 * for lack of memory too. The file may have at most PROTO_JPEG_MAX_BYTES. */
bool baseline_check(struct baseline_checker *checker, struct cursor file, uint32_t lines,
                    struct baseline *out);

/* Writes the `bytes` of the last check, which must have passed, as proto/jpeg.h describes. */
void baseline_write(const struct baseline_checker *checker, uint8_t *to);

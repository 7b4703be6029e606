#include "tests/fuzz/frame.h"

#include <unistd.h>

#include "common/util.h"
#include "proto/wire.h"
#include "tests/fuzz/fuzz.h"

bool frame_take(struct cursor *input, struct frame *out) {
    struct cursor piece = fuzz_piece(input);
    const uint8_t *head = cursor_take(&piece, 2);
    if (!head)
        return false;
    *out = (struct frame){.flags = head[0], .type = head[1], .body = piece};
    if (out->flags & FRAME_DESCRIPTOR)
        out->memory = fuzz_piece(input);
    return true;
}

void frame_send(const struct frame *frame, int socket, int seals) {
    if (frame->flags & FRAME_RAW) {
        send(socket, frame->body.next, frame->body.left_bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
        return;
    }
    int fd = -1;
    if (frame->flags & FRAME_DESCRIPTOR)
        fd = fuzz_memfd(frame->memory, frame->flags & FRAME_UNSEALED ? 0 : seals);
    wire_send(socket, frame->type, frame->body.next, min_u64(frame->body.left_bytes, PROTO_BODY_BYTES), fd);
    if (fd >= 0)
        close(fd);
}

#include "client/connect/handshake.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/grow.h"
#include "common/text.h"

static int open_send(struct connection *connection, struct wait *wait, const struct open_request *request,
                     struct error *err) {
    const char *fingerprint = request->fingerprint ?: "";
    size_t directory_bytes = strlen(request->directory) + 1, spec_bytes = strlen(request->spec);
    if (directory_bytes + HANDSHAKE_FINGERPRINT_BYTES + 1 + spec_bytes > PROTO_TEXT_BYTES)
        return error_set(err, -E2BIG, "the spec is longer than %u MiB; name files by a glob or a range",
                         PROTO_TEXT_BYTES >> 20);
    struct proto_open open = {.job = request->job,
                              .epoch = request->start.epoch,
                              .position = request->start.position,
                              .flags = (request->fingerprint ? PROTO_OPEN_RESUME : 0) |
                                       (request->decodes ? PROTO_OPEN_DECODES : 0)};
    int rc = connection_send_text(connection, wait, request->directory, directory_bytes, err);
    if (rc == 0)
        rc = connection_send_text(connection, wait, fingerprint, strlen(fingerprint) + 1, err);
    if (rc == 0)
        rc = connection_send_text(connection, wait, request->spec, spec_bytes, err);
    return rc < 0 ? rc : connection_send(connection, wait, PROTO_OPEN, &open, sizeof open, err);
}

static int gpus_send(struct connection *connection, struct wait *wait, struct open_request *request,
                     struct layout *layout, struct error *err) {
    if (!request->gpus.count)
        request->list_gpus(&request->gpus);
    layout->gpu_count = request->gpus.count;
    return connection_send(connection, wait, PROTO_GPUS, &request->gpus, sizeof request->gpus, err);
}

static int handshake_add(struct handshake *handshake, const struct wire_message *message, struct error *err) {
    uint32_t type = message->header.type;
    struct layout *layout = &handshake->layout;
    if (type == PROTO_FIELD && message->header.body_bytes == sizeof message->field &&
        layout->field_count < PROTO_MAX_FIELDS) {
        if (!grow_array(layout->fields, handshake->field_capacity, layout->field_count + 1))
            return error_no_memory(err);
        layout->fields[layout->field_count++] = message->field;
        return 0;
    }
    if (type == PROTO_WARNING && !handshake->warning) {
        char text[ERROR_TEXT_BYTES];
        handshake->warning = strdup(text_escape(text, sizeof text, message->error.text));
        return handshake->warning ? 0 : error_no_memory(err);
    }
    if (type == PROTO_CLASSES && !handshake->classes.bytes) {
        handshake->classes = handshake->fingerprint;
        handshake->fingerprint = (struct wire_text){0};
        return 0;
    }
    if (type == PROTO_MANIFEST && !handshake->has_manifest) {
        handshake->has_manifest = true;
        handshake->manifest_fd = message->fd;
        return 0;
    }
    return layout_add(layout, message, err);
}

static int handshake_check(const struct handshake *handshake, struct error *err) {
    const struct wire_text *text = &handshake->fingerprint;
    if (text->length < 2 || text->length > HANDSHAKE_FINGERPRINT_BYTES ||
        strlen(text->bytes) != text->length ||
        handshake->layout.opened.slot_count != handshake->layout.ring.slot_count)
        return connection_invalid(err, "an impossible description of the stream");
    return layout_check(&handshake->layout, err);
}

static int arrays_send(struct connection *connection, struct wait *wait, const struct open_request *request,
                       struct error *err) {
    int rc = connection_check_version(connection, err);
    for (size_t i = 0; rc == 0 && i < request->array_count; i++)
        rc = connection_send_fd(connection, wait, PROTO_ARRAY, NULL, 0, request->array_fds[i], err);
    return rc;
}

static int offer_send(struct connection *connection, struct wait *wait, const struct layout *offer,
                      struct error *err) {
    int rc = 0;
    for (uint32_t i = 0; rc == 0 && i < offer->shard_count; i++) {
        uint32_t memory = offer->shards[i].memory;
        if (offer->memories[memory].kind == PROTO_MEMORY_CUDA)
            rc = connection_send_fd(connection, wait, PROTO_MEMORY, &offer->memories[memory],
                                    sizeof *offer->memories, offer->memory_fds[memory], err);
    }
    return rc ?: connection_send(connection, wait, PROTO_RING, &offer->ring, sizeof offer->ring, err);
}

int handshake_plan(struct connection *connection, struct wait *wait, const struct open_request *request,
                   char **reply_json, struct error *err) {
    char *json;
    if (asprintf(&json, "{\"command\": \"plan\", \"spec\": %s}", request->spec) < 0)
        return error_no_memory(err);
    int rc = arrays_send(connection, wait, request, err);
    if (rc == 0)
        rc = connection_send_text(connection, wait, request->directory, strlen(request->directory) + 1, err);
    if (rc == 0)
        rc = connection_request(connection, wait, json, reply_json, err);
    free(json);
    return rc;
}

/* The daemon's copy of an array is equal to ours, and other ranks may share it. If the swap fails, ours
 * stays. */
static void array_exchange(int ours, int theirs) {
    (void)dup3(theirs, ours, O_CLOEXEC);
    close(theirs);
}

int handshake_open(struct connection *connection, struct wait *wait, struct open_request *request,
                   struct handshake *out, struct error *err) {
    struct wire_message message;
    int rc = arrays_send(connection, wait, request, err);
    if (rc == 0 && request->offer)
        rc = offer_send(connection, wait, request->offer, err);
    if (rc == 0 && request->manifest_fd)
        rc = connection_send_fd(connection, wait, PROTO_MANIFEST, NULL, 0, *request->manifest_fd, err);
    if (rc == 0)
        rc = open_send(connection, wait, request, err);
    size_t exchanged = 0;
    for (bool first = true; rc == 0; first = false) {
        rc = connection_receive(connection, wait, &out->fingerprint, &message, err);
        if (rc < 0)
            break;
        if (message.header.type == PROTO_OPENED) {
            out->layout.opened = message.opened;
            return handshake_check(out, err) ?: layout_check_adoption(&out->layout, request->offer, err);
        }
        if (message.header.type == PROTO_ARRAY && exchanged < request->array_count)
            array_exchange(request->array_fds[exchanged++], message.fd);
        else if (message.header.type != PROTO_NEED_GPUS || !first)
            rc = handshake_add(out, &message, err);
        else if ((rc = gpus_send(connection, wait, request, &out->layout, err)) == 0)
            rc = open_send(connection, wait, request, err);
    }
    return rc;
}

void handshake_clear(struct handshake *handshake) {
    layout_close_descriptors(&handshake->layout);
    if (handshake->has_manifest)
        close(handshake->manifest_fd);
    free(handshake->layout.fields);
    wire_text_clear(&handshake->fingerprint);
    wire_text_clear(&handshake->classes);
    free(handshake->warning);
    *handshake = (struct handshake){0};
}

int handshake_grow(struct connection *connection, struct wait *wait, struct wire_message *message,
                   const struct layout *old, struct layout *out, struct error *err) {
    *out = (struct layout){.opened = old->opened,
                           .fields = old->fields,
                           .field_count = old->field_count,
                           .gpu_count = old->gpu_count};
    int rc = layout_add(out, message, err);
    while (rc == 0 && message->header.type != PROTO_RING)
        if ((rc = connection_receive(connection, wait, NULL, message, err)) == 0)
            rc = layout_add(out, message, err);
    if (rc == 0)
        rc = layout_check(out, err) ?: layout_check_adoption(out, NULL, err);
    if (rc == 0 && layout_difference(old, out))
        return connection_invalid(err, "a new ring that does not fit the stream");
    return rc;
}

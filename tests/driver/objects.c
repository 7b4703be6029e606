/* The register of live objects, by which stale handles and leaks are found. */
#include <stdlib.h>

#include "tests/driver/internal.h"

static const char *const kind_names[OBJECT_KINDS] = {"a stream",         "an event",  "an allocation",
                                                     "an address range", "a mapping", "pinned memory"};
static LIST_HEAD(, object) objects[OBJECT_KINDS];
static uint64_t last_handle = 0x1000; /* Above the default streams' handles. */

void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory)
        violation("the simulator itself is out of memory");
    return memory;
}

void *object_create(enum object_kind kind, size_t struct_bytes, uint64_t id, uint64_t bytes, int gpu) {
    struct object *object = allocate(struct_bytes);
    *object = (struct object){.id = id ? id : ++last_handle, .bytes = bytes, .gpu = gpu};
    LIST_INSERT_HEAD(&objects[kind], object, link);
    sim.usage.objects++;
    return object;
}

void object_destroy(struct object *object) {
    if (object->in_flight > 0 && sim.sticky == CUDA_SUCCESS)
        violation("memory is freed or unpinned under a copy in flight");
    while (object->in_flight > 0)
        pthread_cond_wait(&sim.changed, &sim.lock);
    LIST_REMOVE(object, link);
    sim.usage.objects--;
    free(object);
}

void *object_find(enum object_kind kind, uint64_t id) {
    struct object *object;
    LIST_FOREACH (object, &objects[kind], link)
        if (object->id == id)
            return object;
    return NULL;
}

void *object_overlapping(enum object_kind kind, uint64_t start, uint64_t bytes) {
    struct object *object;
    LIST_FOREACH (object, &objects[kind], link)
        if (start < object->id + object->bytes && object->id < start + bytes)
            return object;
    return NULL;
}

bool object_contains(const struct object *object, uint64_t start, uint64_t bytes) {
    return object && start >= object->id && bytes <= object->bytes &&
           start - object->id <= object->bytes - bytes;
}

void objects_require_none(int gpu, const char *when) {
    for (int kind = 0; kind < OBJECT_KINDS; kind++) {
        struct object *object;
        LIST_FOREACH (object, &objects[kind], link)
            if (gpu == NO_GPU || object->gpu == gpu)
                violation("%s is still alive %s", kind_names[kind], when);
    }
}

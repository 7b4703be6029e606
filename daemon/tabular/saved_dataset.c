#include "daemon/tabular/saved_dataset.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "common/keys.h"
#include "daemon/store/store.h"

#define STATE "state.json"
#define INFO "dataset_info.json"
#define SPLITS "dataset_dict.json"
#define STATE_MAX_BYTES (64 * MIB)

static bool path_join(const char *folder, const char *name, char path[PATH_MAX]) {
    return snprintf(path, PATH_MAX, "%s%s%s", folder, folder[strlen(folder) - 1] == '/' ? "" : "/", name) <
           PATH_MAX;
}

static bool folder_has(const char *folder, const char *name, const struct open_context *context) {
    char path[PATH_MAX];
    const struct store_ops *store = store_find(folder);
    return store->exists && path_join(folder, name, path) && store->exists(context->remote, path);
}

bool saved_dataset_is(const char *path, const struct open_context *context) {
    return (folder_has(path, STATE, context) && folder_has(path, INFO, context)) ||
           folder_has(path, SPLITS, context);
}

int saved_dataset_stray_check(const char *path, const struct open_context *context, struct error *err) {
    const char *slash = strrchr(path, '/');
    if (!slash || (strcmp(slash + 1, SPLITS) != 0 && strcmp(slash + 1, INFO) != 0))
        return 0;
    char folder[PATH_MAX];
    (void)snprintf(folder, sizeof(folder), "%.*s", (int)(slash + 1 - path), path);
    if (!saved_dataset_is(folder, context))
        return 0;
    return error_set(err, -EINVAL,
                     "%s: describes a dataset and holds no samples; name a split's folder, as in \"%s%s\"",
                     path, folder, strcmp(slash + 1, SPLITS) == 0 ? "train" : "");
}

static int json_load_from(const char *folder, const char *name, const struct open_context *context,
                          json_t **out, struct error *err) {
    char path[PATH_MAX];
    struct buffer text = {0};
    uint64_t bytes = 0;
    (void)path_join(folder, name, path);
    int rc = store_find(path)->load(context->remote, path, -1, STATE_MAX_BYTES, &text, &bytes, err)
                 ?: keys_parse((const char *)text.data, bytes, path, out, err);
    buffer_clear(&text);
    if (rc == 0 && context->opened)
        context->opened(context->user, path);
    return rc;
}

static int files_list(const char *folder, const json_t *files, int (*each)(void *user, const char *path),
                      void *user, struct error *err) {
    size_t i = 0;
    do {
        char path[PATH_MAX];
        const char *name = json_string_value(json_object_get(json_array_get(files, i), "filename"));
        if (!name || !path_join(folder, name, path))
            return error_set(err, -EINVAL, "%s: its " STATE " lists no usable \"_data_files\"; save it again",
                             folder);
        if (each(user, path))
            return err->code;
    } while (++i < json_array_size(files));
    return 0;
}

int saved_dataset_list(const char *folder, const struct open_context *context,
                       int (*each)(void *user, const char *path), void *user, struct error *err) {
    json_t *state = NULL;
    bool has_splits = folder_has(folder, SPLITS, context);
    int rc = json_load_from(folder, has_splits ? SPLITS : STATE, context, &state, err);
    if (rc == 0 && has_splits)
        rc = error_set(err, -EISDIR, "%s: holds the splits of a dataset; name one, as in \"%s/%s\"", folder,
                       folder,
                       json_string_value(json_array_get(json_object_get(state, "splits"), 0)) ?: "train");
    else if (rc == 0 && json_array_size(json_object_get(state, "_indices_data_files")))
        rc = error_set(err, -EINVAL,
                       "%s: picks its rows by a file of indices, as early versions of datasets saved them; "
                       "call flatten_indices() and save it again",
                       folder);
    else if (rc == 0)
        rc = files_list(folder, json_object_get(state, "_data_files"), each, user, err);
    json_decref(state);
    return rc;
}

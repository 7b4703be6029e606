/* Walks a source's JSON (a path, a list, or an object with options) and opens each file that it names. */
#include "daemon/dataset/source.h"

#include <limits.h>
#include <stdio.h>

#include "common/grow.h"
#include "common/keys.h"
#include "common/paths.h"
#include "daemon/dataset/joined.h"
#include "daemon/format/images.h"
#include "daemon/format/lines.h"
#include "daemon/store/manifest.h"
#include "daemon/store/parallel.h"
#include "daemon/store/remote/remote.h"
#include "daemon/tabular/fields.h"
#include "daemon/tabular/saved_dataset.h"

#define MAX_NESTING 8U

/* The first path decides whether the source is a list of images, or of files that each hold samples. */
struct walk {
    struct source *source;
    const char *where;
    const struct open_context *context;
    struct error *err;

    bool of_images;
    struct listing images; /* Finished as long as one pattern has named them all. */
    enum images_origin origin;

    struct paths paths;
    const json_t **options; /* For each path. */
    size_t options_capacity;
};

static const char *const list_options[] = {"path", "list", NULL};

static bool walk_is_empty(const struct walk *walk) {
    return !walk->images.count && !walk->paths.count;
}

static int walk_decide(struct walk *walk, const char *first, const json_t *options) {
    struct opening opening = {
        .path = first, .options = options, .where = walk->where, .context = walk->context};
    bool known = true;
    int rc = images_named(first) ? format_is_known(opening, &known, walk->err) : 0;
    walk->of_images = !known;
    return rc;
}

static int image_check(const struct walk *walk, const char *path) {
    if (images_named(path))
        return 0;
    return error_set(
        walk->err, -EINVAL,
        "%s: is among the images of %s, but is not named as one; leave it out, as \"*.jpg\" would", path,
        walk->where);
}

static int walk_add_image(struct walk *walk, const char *path) {
    int rc = 0;
    if (walk->images.owner) {
        struct listing shared = walk->images;
        walk->images = (struct listing){0};
        walk->origin = walk->origin == IMAGES_LISTED ? IMAGES_LISTED : IMAGES_GLOBS;
        for (size_t i = 0; i < shared.count && rc == 0; i++)
            rc = listing_add(&walk->images, listing_name(&shared, i), 0, walk->context, walk->err);
        listing_clear(&shared);
    }
    return rc < 0 ? rc : listing_add(&walk->images, path, 0, walk->context, walk->err);
}

static int walk_add_path(struct walk *walk, const char *path, const json_t *options) {
    if (walk->paths.count == PATHS_MAX)
        return paths_too_many(path, walk->err);
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the items are pointers.
    if (!grow_array(walk->options, walk->options_capacity, walk->paths.count + 1))
        return error_no_memory(walk->err);
    walk->options[walk->paths.count] = options;
    return paths_add(&walk->paths, path, walk->err);
}

struct saved_walk {
    struct walk *walk;
    const json_t *options;
};

static int walk_add_saved(void *user, const char *path) {
    const struct saved_walk *saved = user;
    return walk_add_path(saved->walk, path, saved->options);
}

/* May take over `found`. */
static int walk_add(struct walk *walk, struct listing *found, bool globbed, const json_t *options) {
    bool first = walk_is_empty(walk);
    int rc = first ? walk_decide(walk, listing_name(found, 0), options) : 0;
    if (rc == 0 && walk->of_images && options)
        rc = keys_check(options, walk->where, list_options, walk->err);
    bool saved = !walk->of_images &&
                 saved_dataset_is(listing_name(found, 0), walk->context); /* Spares a look at each. */
    bool whole = first && walk->of_images && found->owner;
    for (size_t i = 0; i < found->count && rc == 0; i++) {
        const char *path = listing_name(found, i);
        if (walk->of_images)
            rc = image_check(walk, path) ?: (whole ? 0 : walk_add_image(walk, path));
        else if (saved && saved_dataset_is(path, walk->context))
            rc = saved_dataset_list(path, walk->context, walk_add_saved, &(struct saved_walk){walk, options},
                                    walk->err);
        else
            rc = saved_dataset_stray_check(path, walk->context, walk->err)
                     ?: walk_add_path(walk, path, options);
    }
    if (globbed)
        walk->origin = whole ? IMAGES_ONE_GLOB : IMAGES_GLOBS;
    if (whole) {
        walk->images = *found;
        *found = (struct listing){0};
    }
    return rc;
}

typedef int found_fn(struct walk *walk, struct listing *found, bool globbed, const json_t *options);

/* Gives `use` the paths that a pattern stands for. They are a finished listing unless it is a plain name. */
static int walk_pattern(struct walk *walk, const char *pattern, const json_t *options, found_fn *use) {
    const struct open_context *context = walk->context;
    if (paths_is_pattern(context->directory, pattern)) {
        char **noted = &walk->source->recursive_pattern;
        if (!*noted && paths_seems_recursive(pattern) && !(*noted = strdup(pattern)))
            return error_no_memory(walk->err);
        struct listing found = {0};
        int rc = manifest_expand(&found, pattern, walk->where, context, walk->err)
                     ?: use(walk, &found, strpbrk(pattern, "*?["), options);
        listing_clear(&found);
        return rc;
    }
    struct paths one = {0};
    int rc = store_find(pattern)->expand(&one, pattern, walk->where, context, walk->err);
    if (rc == 0)
        rc = use(walk, &(struct listing){.entries = &(struct listed){0}, .count = 1, .names = one.names[0]},
                 false, options);
    paths_clear(&one);
    return rc;
}

static int walk_line(void *user, const char *line, struct error *err) {
    struct walk *walk = user;
    const char *folder = walk->context->directory;
    if (!paths_is_url(folder) || paths_is_url(line) || line[0] == '/')
        return walk_pattern(walk, line, NULL, walk_add);
    char url[PATH_MAX];
    if (snprintf(url, sizeof(url), "%s%s", folder, line + (strncmp(line, "./", 2) == 0 ? 2 : 0)) >= PATH_MAX)
        return error_set(err, -ENAMETOOLONG, "%.200s...: is over the limit of %d bytes a URL; shorten it",
                         url, PATH_MAX - 1);
    return walk_pattern(walk, url, NULL, walk_add);
}

/* The list stays open, so that other ranks share one that is in memory. */
static int walk_list(struct walk *walk, const char *path) {
    struct source *source = walk->source;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): the items are pointers.
    if (!grow_array(source->lists, source->list_capacity, source->list_count + 1))
        return error_no_memory(walk->err);
    const struct open_context *outer = walk->context;
    struct open_context inner = *outer;
    inner.shuffled = false;
    if (file_open(path, &inner, &source->lists[source->list_count], walk->err))
        return walk->err->code;
    char folder[PATH_MAX];
    const struct file *list = source->lists[source->list_count++];
    path = list->path; /* Without a URL's query. */
    const char *slash = strrchr(path, '/');
    (void)snprintf(folder, sizeof(folder), "%.*s", slash ? (int)(slash + 1 - path) : 0, path);
    inner.directory = slash ? folder : outer->directory;
    walk->context = &inner;
    int rc = remote_confirm(list, walk->err) ?: lines_read(list, walk_line, walk, walk->err);
    walk->context = outer;
    if (rc == 0 && walk_is_empty(walk))
        return error_set(walk->err, -EINVAL, "%s: names no file; write a path on each line", path);
    return rc;
}

static int walk_lists(struct walk *walk, struct listing *lists, bool globbed, const json_t *options) {
    (void)globbed;
    int rc = keys_check(options, walk->where, list_options, walk->err);
    for (size_t i = 0; i < lists->count && rc == 0; i++)
        rc = walk_list(walk, listing_name(lists, i));
    return rc;
}

static int walk_string(struct walk *walk, const char *pattern, const json_t *options) {
    bool is_list = false;
    return keys_bool(options, walk->where, "list", &is_list, walk->err)
               ?: walk_pattern(walk, pattern, options, is_list ? walk_lists : walk_add);
}

// NOLINTNEXTLINE(misc-no-recursion): at most MAX_NESTING deep.
static int walk_value(struct walk *walk, const json_t *value, const json_t *options, unsigned depth) {
    if (depth > MAX_NESTING)
        return error_set(walk->err, -EINVAL, "%s: is nested more than %u deep; use one flat list",
                         walk->where, MAX_NESTING);
    if (json_string_length(value) > 0)
        return walk_string(walk, json_string_value(value), options);
    if (!options && json_object_get(value, "path"))
        return walk_value(walk, json_object_get(value, "path"), value, depth + 1);
    if (json_object_get(value, "mix"))
        return error_set(walk->err, -EINVAL,
                         "%s: is a mix, which can only be the whole of \"data\"; move it up", walk->where);
    if (json_array_size(value) == 0)
        return error_set(walk->err, -EINVAL,
                         "%s: names no file; give a path, a list of paths, or an object with \"path\"",
                         walk->where);
    int rc = 0;
    for (size_t i = 0; i < json_array_size(value) && rc == 0; i++)
        rc = walk_value(walk, json_array_get(value, i), options, depth + 1);
    return rc;
}

static int doubt_refuse(const struct shard_file *shard_file, struct error *err) {
    return error_set(err, -EINVAL, "%s: %s", shard_file->path, shard_file->doubt);
}

static int walk_open(void *user, size_t i, const struct open_context *context, struct error *err) {
    const struct walk *walk = user;
    struct opening opening = {
        .path = walk->paths.names[i], .options = walk->options[i], .where = walk->where, .context = context};
    int rc = joined_open(&walk->source->shard_files[i], opening, walk->paths.count, err);
    const struct shard_file *stored = joined_stored(&walk->source->shard_files[i]);
    return rc == -EINVAL && stored->doubt ? doubt_refuse(stored, err) : rc;
}

uint32_t source_field(const struct source *source, const struct shard_file *shard_file, uint32_t field) {
    const struct shard_file *first = &source->shard_files[0];
    const char *name = first->fields[field].name;
    if (first->field_count == 1 && shard_file->field_count == 1 &&
        (!name || !shard_file->fields[0].name || first->picked || shard_file->picked))
        return 0;
    return name ? shard_file_field_named(shard_file, name) : NO_FIELD;
}

/* Gives `to` the fields of `from` that it lacks, if its samples may lack fields. */
static int shard_file_adopt_fields(struct shard_file *to, const struct shard_file *from, struct error *err) {
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): parallel_run has opened every shard_file.
    if (to->format->adopt && from->format->adopt)
        return to->format->adopt(to, from, err);
    for (uint32_t i = 0; to->format->has && to->format == from->format && i < from->field_count; i++) {
        const struct shard_file_field *field = &from->fields[i];
        if (shard_file_field_named(to, field->name) != NO_FIELD)
            continue;
        if (to->field_count == PROTO_MAX_FIELDS)
            return error_set(err, -EINVAL,
                             "%s: its field \"%s\" is past the limit of %u; take the dots out of the keys",
                             from->path, field->name, PROTO_MAX_FIELDS);
        if (shard_file_add_field(to, field->name, field->storage, field->array.type.dtype, err))
            return err->code;
    }
    return 0;
}

static int shard_file_agrees(const struct source *source, const struct shard_file *shard_file,
                             struct error *err) {
    const struct shard_file *first = &source->shard_files[0];
    if (shard_file->field_count != first->field_count)
        return error_set(err, -EINVAL, "%s: has %u fields, but %s has %u; the files of a source must agree",
                         shard_file->path, shard_file->field_count, first->path, first->field_count);
    for (uint32_t i = 0; i < first->field_count; i++) {
        uint32_t own = source_field(source, shard_file, i);
        if (own == NO_FIELD)
            return error_set(err, -EINVAL,
                             "%s: has no field \"%s\", as %s has; the files of a source must agree",
                             shard_file->path, first->fields[i].name, first->path);
        if (fields_agree(shard_file, own, first, i, "the files of a source", err))
            return err->code;
    }
    return classes_agree(shard_file, first, err);
}

static struct sample_type_text field_format(const struct shard_file_field *field) {
    struct sample_type_text out = sample_type_format(&field->array.type);
    if (field->storage == STORAGE_VARIABLE)
        memcpy(strchr(out.text, '['), "[any length]", sizeof("[any length]"));
    return out;
}

int fields_agree(const struct shard_file *shard_file, uint32_t field, const struct shard_file *other,
                 uint32_t other_field, const char *who, struct error *err) {
    const struct shard_file_field *a = &shard_file->fields[field], *b = &other->fields[other_field];
    if (shard_file->format->place && other->format->place)
        return 0; /* It matters only if the column is selected: see table_column_check. */
    if (sample_type_equal(&a->array.type, &b->array.type) &&
        (a->storage == STORAGE_VARIABLE) == (b->storage == STORAGE_VARIABLE))
        return 0;
    return error_set(err, -EINVAL, "%s: has samples of %s, but %s has %s; %s must agree in dtype and shape",
                     shard_file->path, field_format(a).text, other->path, field_format(b).text, who);
}

int classes_agree(const struct shard_file *shard_file, const struct shard_file *other, struct error *err) {
    if (!shard_file->classes || !other->classes || json_equal(shard_file->classes, other->classes))
        return 0;
    return error_set(
        err, -EINVAL,
        "%s: has other classes than %s, so their labels would not agree; give both the same \"classes\"",
        shard_file->path, other->path);
}

static int shifts_refuse(const struct source *source, const struct source *other, const char *where,
                         struct error *err) {
    for (size_t i = 0; i < source->shard_file_count; i++)
        if (joined_is_shifted(&source->shard_files[i],
                              i < other->shard_file_count ? &other->shard_files[i] : NULL))
            return error_set(
                err, -EINVAL,
                "%s: %s has a bad document, such as a null, after which its windows would not line "
                "up with %s; give the field a \"fill\", or mend the file",
                where, source->shard_files[i].path, other->shard_files[0].path);
    return 0;
}

int joins_agree(const struct source *source, const struct source *other, const char *where,
                struct error *err) {
    for (size_t i = 0; i < min_u64(source->shard_file_count, other->shard_file_count); i++) {
        const struct shard_file *a = &source->shard_files[i], *b = &other->shard_files[i];
        if (joined_are_at_odds(a, b))
            return error_set(err, -EINVAL,
                             "%s: %s and %s differ in %sthe lengths of their documents, or one has a bad "
                             "document; fields that are joined must agree, file by file",
                             where, a->path, b->path, joined_is_packed(a) ? "\"pack\" or in " : "");
    }
    return shifts_refuse(source, other, where, err) ?: shifts_refuse(other, source, where, err);
}

static int source_join(struct source *source, struct error *err) {
    struct shard_file *first = &source->shard_files[0], *end = first + source->shard_file_count;
    source->samples = 0;
    for (struct shard_file *shard_file = first + 1; shard_file < end; shard_file++)
        if (shard_file_adopt_fields(first, shard_file, err))
            return err->code;
    for (struct shard_file *shard_file = first; shard_file < end; shard_file++) {
        if (shard_file_adopt_fields(shard_file, first, err) || shard_file_agrees(source, shard_file, err))
            return err->code;
        if (shard_file->samples > INT64_MAX - source->samples)
            return error_set(err, -EINVAL, "%s: brings the samples past the limit of 2^63; check its header",
                             shard_file->path);
        source->samples += shard_file->samples;
    }
    if (!first->field_count && first->format->place)
        return error_set(err, -EINVAL, "%s: has no columns; write it again with some", first->path);
    if (!first->field_count)
        return error_set(
            err, -EINVAL,
            "%s: holds no samples; a tar's members must be files, not links, with names like KEY.EXTENSION, "
            "and no part of their paths may start with a dot",
            first->path);
    return 0;
}

int source_adopt_fields(struct source *source, const struct source *from, struct error *err) {
    uint32_t had = source->shard_files[0].field_count;
    if (shard_file_adopt_fields(&source->shard_files[0], &from->shard_files[0], err))
        return err->code;
    return source->shard_files[0].field_count == had && !source->shard_files[0].format->adopt
               ? 0
               : source_join(source, err);
}

/* A table in doubt is taken for a shard if it fits the largest of the others. */
static int source_settle_doubts(const struct source *source, struct error *err) {
    const struct shard_file *largest = NULL;
    for (size_t i = 0; i < source->shard_file_count; i++) {
        const struct shard_file *file = joined_stored(&source->shard_files[i]);
        if (file->format->place && !file->doubt && file->samples > (largest ? largest->samples : 0))
            largest = file;
    }
    for (size_t i = 0; i < source->shard_file_count; i++) {
        const struct shard_file *file = joined_stored(&source->shard_files[i]);
        if (file->doubt && !(largest && fields_fit(file, largest)))
            return doubt_refuse(file, err);
    }
    return 0;
}

static int source_drop_void(struct source *source, struct error *err) {
    struct shard_file *files = source->shard_files;
    size_t kept = 0;
    for (size_t i = 0; i < source->shard_file_count; i++)
        kept += !joined_is_void(&files[i]);
    if (!kept)
        return error_set(err, -EINVAL, "%s: holds no documents to join; name a file that does",
                         files[0].path);
    kept = 0;
    for (size_t i = 0; i < source->shard_file_count; i++)
        if (joined_is_void(&files[i]))
            shard_file_close(&files[i]);
        else
            files[kept++] = files[i];
    source->shard_file_count = kept;
    return 0;
}

static int walk_open_all(struct walk *walk) {
    struct source *source = walk->source;
    source->shard_files = calloc(walk->paths.count, sizeof(*source->shard_files));
    if (!source->shard_files)
        return error_no_memory(walk->err);
    source->shard_file_count = walk->paths.count;
    if (parallel_run(source->shard_file_count, walk_open, walk, walk->context, "opening files", walk->err) ||
        source_settle_doubts(source, walk->err) || source_drop_void(source, walk->err) ||
        source_join(source, walk->err))
        return walk->err->code;
    if (!source->samples && keys_get(walk->options[0], "window"))
        return error_set(walk->err, -EINVAL, "%s: has fewer tokens than one window; lower %s.window",
                         source->shard_files[0].path, walk->where);
    return 0;
}

static int walk_open_images(struct walk *walk) {
    struct source *source = walk->source;
    if (!walk->images.owner && listing_finish(&walk->images, false, walk->err))
        return walk->err->code;
    source->shard_files = calloc(1, sizeof(*source->shard_files));
    if (!source->shard_files)
        return error_no_memory(walk->err);
    source->shard_file_count = 1;
    source->samples = walk->images.count;
    return images_open(source->shard_files, &walk->images, walk->origin, walk->context, walk->err);
}

int source_open(struct source *source, const json_t *spec, const char *where,
                const struct open_context *context, struct error *err) {
    struct walk walk = {.source = source, .where = where, .context = context, .err = err};
    int rc = walk_value(&walk, spec, NULL, 0);
    if (rc == 0)
        rc = walk.of_images ? walk_open_images(&walk) : walk_open_all(&walk);
    listing_clear(&walk.images);
    paths_clear(&walk.paths);
    free(walk.options);
    return rc;
}

void source_close(struct source *source) {
    for (size_t i = 0; i < source->shard_file_count; i++)
        shard_file_close(&source->shard_files[i]);
    free(source->shard_files);
    for (size_t i = 0; i < source->list_count; i++)
        file_close(source->lists[i]);
    free((void *)source->lists);
    free(source->recursive_pattern);
}

#include "ctl/dump_paths.h"

#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "ctl/report.h"

/* Leaves room within NAME_MAX for the rest of a character, the field's number and the extension. */
#define STEM_BYTES 230

/* Writes troublesome bytes as %XX. A name that is empty or cut ends in "%~" and the field's number, which
 * no other name can give. */
static void stem_make(char stem[NAME_MAX], const char *name, uint32_t number) {
    const unsigned char *first = (const unsigned char *)name, *next = first;
    size_t used = 0;
    for (; *next && used < STEM_BYTES + ((*next & 0xc0) == 0x80 ? 3U : 0U); next++) {
        bool reserved = next == first && (*next == '.' || strcmp(name, DUMP_INDEX) == 0);
        bool unsafe = *next < ' ' || *next == 0x7f || strchr("/\\%", *next);
        used += (size_t)snprintf(stem + used, NAME_MAX - used, reserved || unsafe ? "%%%02X" : "%c", *next);
    }
    if (*next || !used)
        snprintf(stem + used, NAME_MAX - used, "%%~%u", number);
}

int dump_path(char path[PATH_MAX], const char *folder, const char *name, uint32_t number, struct error *err) {
    char stem[NAME_MAX] = DUMP_INDEX;
    if (name)
        stem_make(stem, name, number);
    if (snprintf(path, PATH_MAX, "%s/%s.npy", folder, stem) >= PATH_MAX)
        return error_set(err, -ENAMETOOLONG, "--out: the path is too long; choose a shorter one");
    if (name && strcmp(name, stem) != 0)
        report_note("field %s goes to %s.npy", name, stem);
    return 0;
}

static bool path_is(const char *path, const struct stat *target) {
    struct stat file;
    return stat(path, &file) == 0 && file.st_dev == target->st_dev && file.st_ino == target->st_ino;
}

static bool pattern_names(const char *pattern, const char *directory, const struct stat *target) {
    char path[3 * PATH_MAX];
    const char *base = pattern[0] == '/' ? "" : directory;
    snprintf(path, sizeof path, "%s/%s", base, pattern);
    if (path_is(path, target))
        return true;
    size_t used = 0;
    for (; *base; base++)
        used +=
            (size_t)snprintf(path + used, sizeof path - used, strchr("*?[{\\", *base) ? "\\%c" : "%c", *base);
    snprintf(path + used, sizeof path - used, "/%s", pattern);
    glob_t matches = {0};
    bool found = false;
    if (glob(path, GLOB_BRACE | GLOB_NOSORT, NULL, &matches) == 0) {
        for (size_t i = 0; !found && i < matches.gl_pathc; i++)
            found = path_is(matches.gl_pathv[i], target);
    }
    globfree(&matches);
    return found;
}

/* Only the daemon knows the grammar of sources, so every string is taken for a path.
 * NOLINTNEXTLINE(misc-no-recursion): jansson limits the depth. */
static bool value_names(json_t *value, const char *directory, const struct stat *target) {
    size_t i;
    const char *key;
    json_t *item;
    json_array_foreach (value, i, item) {
        if (value_names(item, directory, target))
            return true;
    }
    json_object_foreach (value, key, item) {
        if (value_names(item, directory, target))
            return true;
    }
    return json_is_string(value) && pattern_names(json_string_value(value), directory, target);
}

int dump_path_check(const char *path, const struct spec_input *spec, struct error *err) {
    struct stat target;
    if (stat(path, &target) == 0 &&
        (value_names(json_object_get(spec->root, "data"), spec->directory, &target) ||
         value_names(json_object_get(spec->root, "subset"), spec->directory, &target)))
        return error_set(err, -EEXIST,
                         "%s: the spec reads this file, and dump would replace it; write elsewhere", path);
    return 0;
}

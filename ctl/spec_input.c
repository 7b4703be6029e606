#include "ctl/spec_input.h"

#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/dtype.h"
#include "common/keys.h"
#include "common/paths.h"
#include "common/text.h"
#include "common/util.h"
#include "ctl/progress.h"
#include "ctl/report.h"
#include "ctl/request.h"
#include "proto/proto.h"

#define JSON_SPACE " \t\r\n"
#define BARE_SHARD_ROWS 256
#define BARE_SHARD_BYTES (32 * MIB)

static int file_unreadable(const char *path, struct error *err) {
    return error_set(err, -errno, "%s: cannot read it: %s; check the path and its permissions", path,
                     strerror(errno));
}

int json_file_read(const char *path, json_t **out, struct error *err) {
    bool piped = strcmp(path, "-") == 0;
    const char *name = piped ? "standard input" : path;
    FILE *file = piped ? stdin : fopen(path, "rbe");
    if (!file)
        return file_unreadable(path, err);
    /* Only the pages that are filled take memory. */
    char *text = malloc(PROTO_TEXT_BYTES + 1);
    size_t bytes = text ? fread(text, 1, PROTO_TEXT_BYTES + 1, file) : 0;
    int rc = text ? 0 : error_no_memory(err);
    if (ferror(file))
        rc = file_unreadable(name, err);
    else if (bytes > PROTO_TEXT_BYTES)
        rc = error_set(err, -EFBIG,
                       "%s: JSON is limited to %s; name files with a glob, or in a file with \"list\": true",
                       name, text_size(PROTO_TEXT_BYTES).text);
    if (!piped)
        fclose(file);
    if (rc == 0)
        rc = keys_parse(text, bytes, name, out, err);
    free(text);
    return rc;
}

/* Tells JSON from a brace range or a glob, which can start with the same brackets. */
static bool text_is_json(const char *text) {
    text += strspn(text, JSON_SPACE);
    if (text[0] != '{' && text[0] != '[')
        return false;
    char next = text[1 + strspn(text + 1, JSON_SPACE)];
    const char *colon = strchr(text, ':');
    return strchr("\"'{}/#", next) || (colon && colon[1] != ':');
}

/* Binary data that starts with a brace, as safetensors can, has a NUL soon after. */
bool file_is_json(const char *path) {
    char start[256] = "";
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t bytes = read(fd, start, sizeof start - 1);
    close(fd);
    return bytes > 0 && strlen(start) == (size_t)bytes &&
           text_is_json(start + (strncmp(start, "\xef\xbb\xbf", 3) == 0 ? 3 : 0));
}

/* By its name, or by a second value after the first. */
static bool file_is_json_lines(const char *path, const char *extension) {
    struct stat status;
    if (extension && (strcasecmp(extension, ".jsonl") == 0 || strcasecmp(extension, ".ndjson") == 0))
        return true;
    FILE *file = stat(path, &status) == 0 && S_ISREG(status.st_mode) ? fopen(path, "re") : NULL;
    if (!file)
        return false;
    char next[2] = "";
    (void)!fscanf(file, "\xef\xbb\xbf");
    json_t *first = json_loadf(file, JSON_DISABLE_EOF_CHECK | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
    bool is_lines = first && fscanf(file, "%*[ \t\r\n]%1[{]", next) == 1;
    json_decref(first);
    (void)fclose(file);
    return is_lines;
}

static bool operand_is_json_file(const char *operand) {
    const char *extension = strrchr(operand, '.');
    struct stat file;
    if (paths_has_url(operand) || file_is_json_lines(operand, extension))
        return false;
    if (strcmp(operand, "-") == 0 || (extension && strcasecmp(extension, ".json") == 0))
        return true;
    if (stat(operand, &file) < 0)
        return false;
    return S_ISFIFO(file.st_mode) || (S_ISREG(file.st_mode) && file_is_json(operand));
}

static int string_make(const char *text, json_t **out, struct error *err) {
    errno = 0;
    *out = json_string(text);
    if (*out)
        return 0;
    if (errno == ENOMEM)
        return error_no_memory(err);
    return error_set(err, -EILSEQ, "%s: the name is not UTF-8; rename it", text);
}

static int string_append(json_t *array, const char *text, struct error *err) {
    json_t *string = NULL;
    int rc = string_make(text, &string, err);
    return rc == 0 && json_array_append_new(array, string) < 0 ? error_no_memory(err) : rc;
}

/* Several operands are what the shell has made of a glob. */
static int paths_read(const struct arguments *arguments, json_t **out, struct error *err) {
    if (arguments->operand_count == 1)
        return string_make(arguments->operands[0], out, err);
    *out = json_array();
    int rc = *out ? 0 : error_no_memory(err);
    for (size_t i = 0; rc == 0 && i < arguments->operand_count; i++) {
        const char *operand = arguments->operands[i];
        if (operand_is_json_file(operand))
            return error_set(err, USAGE_ERROR, "%s is a spec, so it must be the only argument", operand);
        rc = string_append(*out, operand, err);
    }
    return rc;
}

/* `spec_path` is NULL when the spec came from no file. */
static int directory_find(const char *spec_path, char **out, struct error *err) {
    char copy[PATH_MAX];
    bool descriptor = spec_path && (strcmp(spec_path, "/dev/stdin") == 0 ||
                                    strncmp(spec_path, "/dev/fd/", strlen("/dev/fd/")) == 0 ||
                                    strncmp(spec_path, "/proc/self/fd/", strlen("/proc/self/fd/")) == 0);
    snprintf(copy, sizeof copy, "%s", spec_path && !descriptor ? spec_path : ".");
    const char *directory = dirname(copy);
    *out = realpath(directory, NULL);
    /* That must not stop absolute paths, and no relative path may be found in its place. */
    if (!*out && errno == ENOENT && strcmp(directory, ".") == 0)
        *out = strdup("/(deleted working directory)");
    return *out ? 0 : file_unreadable(directory, err);
}

/* A number or a truth value cannot be a field's source, so it gives away a spec whose "data" is misspelt. */
static bool value_is_spec(json_t *value) {
    if (json_object_get(value, "data"))
        return true;
    if (json_object_get(value, "path") || json_object_get(value, "mix"))
        return false;
    const char *key;
    const json_t *member;
    json_object_foreach (value, key, member) {
        if (json_is_number(member) || json_is_boolean(member))
            return true;
    }
    return false;
}

/* Rows in a list, or columns of numbers or by pandas' row labels. No source has such a form. */
static bool value_is_table(json_t *value) {
    const json_t *row = json_array_get(value, 0);
    if (json_is_object(row))
        return !json_object_get(row, "path") && !json_object_get(row, "mix");
    if (json_object_get(value, "path") || json_object_get(value, "mix"))
        return false;
    const char *key;
    const json_t *column;
    json_object_foreach (value, key, column) {
        if (json_is_number(json_array_get(column, 0)) || json_object_get(column, "0"))
            return true;
    }
    return false;
}

/* The daemon does not know these. */
static void python_options_remove(const struct spec_input *spec) {
    static const char *const keys[] = {"cast", "normalize", "layout"};
    const char *name;
    json_t *options;
    json_object_foreach (json_object_get(spec->root, "fields"), name, options) {
        char found[sizeof ", cast, normalize, layout"] = "";
        size_t used = 0;
        for (size_t i = 0; i < ARRAY_COUNT(keys); i++)
            if (json_object_del(options, keys[i]) == 0)
                used +=
                    (size_t)snprintf(found + used, sizeof found - used, "%s%s", used ? ", " : "", keys[i]);
        if (used)
            report_note("fields.%s: leaving out %s, which Python applies to a batch after it has arrived",
                        name, found);
    }
}

int spec_input_read(const struct arguments *arguments, struct spec_input *spec, struct error *err) {
    *spec = (struct spec_input){0};
    const char *operand = arguments->operands[0];
    bool alone = arguments->operand_count == 1;
    bool inline_json = alone && text_is_json(operand) && access(operand, F_OK) < 0;
    bool in_file = alone && !inline_json && operand_is_json_file(operand);
    int rc = inline_json ? keys_parse(operand, strlen(operand), "the spec", &spec->root, err)
             : in_file   ? json_file_read(operand, &spec->root, err)
                         : paths_read(arguments, &spec->root, err);
    if (rc < 0)
        return rc;
    spec->bare = !value_is_spec(spec->root);
    if (spec->bare && in_file && value_is_table(spec->root))
        return error_set(err, -EINVAL,
                         "%s: is no spec, and seems to be a table in one JSON value; write JSON Lines, "
                         "as pandas does with orient=\"records\", lines=True, and name the file .jsonl",
                         operand);
    if (spec->bare)
        spec->root = json_pack("{so}", "data", spec->root);
    python_options_remove(spec);
    return spec->root ? directory_find(in_file ? operand : NULL, &spec->directory, err)
                      : error_no_memory(err);
}

void spec_input_clear(struct spec_input *spec) {
    json_decref(spec->question);
    json_decref(spec->root);
    free(spec->directory);
}

int spec_input_set(struct spec_input *spec, const char *key, json_t *value, struct error *err) {
    return json_object_set_new(spec->root, key, value) < 0 ? error_no_memory(err) : 0;
}

int spec_input_override(struct spec_input *spec, const struct arguments *arguments, const char *key,
                        uint64_t least, struct error *err) {
    uint64_t value = 0;
    int rc = arguments_integer(arguments, key, least, &value, err);
    if (rc < 0 || !arguments_text(arguments, key))
        return rc;
    return spec_input_set(spec, key, json_integer((json_int_t)value), err);
}

int spec_input_load_state(struct spec_input *spec, const struct arguments *arguments, struct error *err) {
    const char *path = arguments_text(arguments, "state");
    if (!path)
        return 0;
    json_t *state = NULL;
    int rc = json_file_read(path, &state, err);
    if (rc == 0 && !json_is_object(state)) {
        json_decref(state);
        return error_set(err, -EINVAL, "%s: not a saved state; give a file that --save-state wrote", path);
    }
    return rc < 0 ? rc : spec_input_set(spec, "state", state, err);
}

int spec_input_ask(const struct spec_input *spec, const char *command, const struct arguments *arguments,
                   json_t **reply, struct error *err) {
    struct wait wait = {.progress = progress_report};
    json_t *directory = NULL;
    struct connection connection;
    int rc = string_make(spec->directory, &directory, err);
    if (rc == 0)
        rc = discovery_open(arguments_text(arguments, "socket"), &wait, &connection, err);
    if (rc == 0) {
        json_t *request =
            json_pack("{ss sO sO so* so*}", "command", command, "directory", directory, "spec", spec->root,
                      "files", strcmp(command, "plan") == 0 ? json_true() : NULL, "inode",
                      spec->output_inode ? json_integer((json_int_t)spec->output_inode) : NULL);
        if (spec->question && json_object_update(request, spec->question) < 0) {
            json_decref(request);
            request = NULL;
        }
        if (spec->output &&
            (rc = connection_send_fd(&connection, &wait, PROTO_ARRAY, NULL, 0, fileno(spec->output), err)))
            json_decref(request);
        else
            rc = request_send(&connection, request, &wait, reply, err);
        connection_close(&connection);
    }
    json_decref(directory);
    return rc;
}

static bool ending_is(const char *field, const char *ending) {
    const char *dot = strrchr(field, '.');
    return strcmp(dot ? dot + 1 : field, ending) == 0;
}

static json_t *options_choose(const json_t *field, int image_side, json_t *length) {
    static const char *const endings[] = {"image", "jpg", "jpeg", "png", "webp", "tif",
                                          "tiff",  "gif", "bmp",  "ppm", "pgm",  "pbm"};
    const char *name = member_text(field, "name");
    bool is_image = strcmp(member_text(field, "format"), "images") == 0;
    for (size_t i = 0; i < ARRAY_COUNT(endings); i++)
        is_image |= ending_is(name, endings[i]);
    if (is_image)
        return json_pack("{s{si}}", "image", "size", image_side);
    /* Any other length would need 1-d arrays. */
    if (ending_is(name, "npy") && !json_is_integer(length))
        return json_pack("{ss}", "as", "bytes");
    return json_pack("{sO}", "length", length);
}

int spec_input_choose_fields(struct spec_input *spec, const struct arguments *arguments, int image_side,
                             json_t *length, struct error *err) {
    json_t *dataset = NULL;
    json_t *options = json_object();
    int rc = spec_input_ask(spec, "inspect", arguments, &dataset, err);
    size_t i;
    const json_t *field;
    json_array_foreach (json_object_get(dataset, "fields"), i, field) {
        if (!json_is_null(json_array_get(json_object_get(field, "shape"), 0)))
            continue;
        if (json_object_set_new(options, member_text(field, "name"),
                                options_choose(field, image_side, length)) < 0)
            rc = error_no_memory(err);
    }
    if (rc == 0)
        rc = spec_input_set(spec, "fields", json_incref(options), err);
    json_decref(options);
    json_decref(dataset);
    json_decref(length);
    return rc;
}

static double sample_bytes(const json_t *inspected) {
    double total = 0;
    size_t i, axis;
    const json_t *field, *length;
    json_array_foreach (json_object_get(inspected, "fields"), i, field) {
        enum dtype dtype;
        double bytes = dtype_parse(member_text(field, "dtype"), &dtype) ? dtype_bytes(dtype) : 1;
        json_array_foreach (json_object_get(field, "shape"), axis, length)
            bytes *= json_number_value(length);
        total += bytes;
    }
    return total;
}

static int batch_size_choose(struct spec_input *spec, const struct arguments *arguments, struct error *err) {
    json_t *inspected = NULL;
    int rc = spec_input_ask(spec, "inspect", arguments, &inspected, err);
    if (rc < 0)
        return rc;
    double bytes = sample_bytes(inspected);
    json_decref(inspected);
    uint64_t rows = BARE_SHARD_ROWS;
    while (rows > 1 && (double)rows * bytes > (double)BARE_SHARD_BYTES)
        rows /= 2;
    rows *= max_u64(1, json_array_size(json_object_get(spec->root, "devices")));
    return spec_input_set(spec, "batch_size", json_integer((json_int_t)rows), err);
}

int spec_input_complete(struct spec_input *spec, const struct arguments *arguments, struct error *err) {
    int rc = arguments_text(arguments, "device") ? spec_input_set(spec, "devices", json_array(), err) : 0;
    for (size_t i = 0; rc == 0 && i < arguments->flag_count; i++) {
        if (strcmp(arguments->flags[i].name, "device") == 0)
            rc = string_append(json_object_get(spec->root, "devices"), arguments->flags[i].value, err);
    }
    return rc == 0 && spec->bare ? batch_size_choose(spec, arguments, err) : rc;
}

/* Reading users' JSON: what is accepted, and what the messages say. */
#include <stdlib.h>

#include "common/util.h"
#include "tests/unit/spec_checks.h"

static struct error err;

static int parse(const char *text) {
    json_t *value;
    int rc = keys_parse(json_text(text).text, strlen(text), "the spec", &value, &err);
    cr_assert_eq(value != NULL, rc == 0);
    json_decref(value);
    return rc;
}

Test(keys, byte_order_mark_and_crlf_are_accepted) {
    cr_assert_eq(parse("\xef\xbb\xbf{\r\n'a': 'caf\xc3\xa9'\r\n}\r\n"), 0);
    cr_assert_eq(parse("'just a path'"), 0);
}

Test(keys, bad_text_is_refused_with_its_place) {
    expect_refusal(parse("{\n'a': 1,\n}"), &err, -EINVAL, "the spec, line 3, column 1: ");
    expect_refusal(parse("{'a': 1, 'a': 2}"), &err, -EINVAL, "give each key once");
    expect_refusal(parse("9223372036854775808"), &err, -EINVAL, "below 2^63");
    expect_refusal(parse("'a\\u0000'"), &err, -EINVAL, "NUL character");
    expect_refusal(parse("\xff\xfe{"), &err, -EINVAL, "save it as UTF-8");
    expect_refusal(parse(""), &err, -EINVAL, "the spec is empty");
    expect_refusal(parse("\xef\xbb\xbf"), &err, -EINVAL, "the spec is empty");
}

Test(keys, deep_nesting_is_refused) {
    static char text[100000];
    memset(text, '[', sizeof(text));
    json_t *value;
    expect_refusal(keys_parse(text, sizeof(text), "the spec", &value, &err), &err, -EINVAL, "depth");
}

Test(keys, nearest_finds_typos_and_nothing_far) {
    static const char *const known[] = {"global_batch_size", "batch_size", "shuffle", "seed", "world", NULL};
    static const char *const cases[][2] = {{"shufle", "shuffle"},
                                           {"SHUFFLE", "shuffle"},
                                           {"sede", "seed"},
                                           {"batch", "batch_size"},
                                           {"batchSize", "batch_size"},
                                           {"world_size", "world"},
                                           {"global_batch", "global_batch_size"}};
    for (size_t i = 0; i < ARRAY_COUNT(cases); i++)
        cr_expect_str_eq(keys_nearest(cases[i][0], known), cases[i][1]);
    char long_word[300] = {0};
    memset(long_word, 's', sizeof(long_word) - 1);
    cr_expect_null(keys_nearest(long_word, known));
    cr_expect_null(keys_nearest("colour", known));
    cr_expect_null(keys_nearest("", known));
}

Test(keys, unknown_key_gets_a_suggestion_or_the_list) {
    static const char *const known[] = {"dtype", "shape", "offset", NULL};
    static const char *const cases[][2] = {
        {"{'dtyp': 1}", "data.x: unknown key 'dtyp'; did you mean 'dtype'?"},
        {"{'\\u001b[2J': 1}", "'\\x1b[2J'; remove it, or use 'dtype', 'shape' or 'offset'"},
        {"[1]", "data.x: got a list of 1; give an object"}};
    for (size_t i = 0; i < ARRAY_COUNT(cases); i++) {
        json_t *object = json_from(cases[i][0]);
        expect_refusal(keys_check(object, "data.x", known, &err), &err, -EINVAL, cases[i][1]);
        json_decref(object);
    }
}

Test(keys, values_are_read_or_left_alone) {
    static const char *const choices[] = {"rgb", "gray", NULL};
    json_t *object = json_from("{'n': 1e6, 'none': null, 'yes': true, 'mode': 'gray'}");
    uint64_t number = 5;
    cr_assert_eq(keys_integer(NULL, "", "n", 0, 9, &number, &err), 0);
    cr_assert_eq(keys_integer(object, "", "none", 0, 9, &number, &err), 0);
    cr_assert_eq(keys_integer(object, "", "absent", 0, 9, &number, &err), 0);
    cr_assert_eq(number, 5);
    cr_assert(keys_integer(object, "", "n", 1000000, 1000000, &number, &err) == 0 && number == 1000000);
    bool yes = false;
    cr_assert(keys_bool(object, "", "yes", &yes, &err) == 0 && yes);
    int choice = 0;
    cr_assert(keys_choice(object, "", "mode", choices, &choice, &err) == 0 && choice == 1);
    expect_refusal(keys_choice(object, "image", "n", choices, &choice, &err), &err, -EINVAL,
                   "image.n: got 1000000.0; give 'rgb' or 'gray'");
    json_decref(object);
}

Test(keys, only_exact_whole_numbers_count) {
    static const char *const cases[] = {"-1",  "1.5",  "-2.0", "1e300", "9007199254740993.0",
                                        "'1'", "true", "[1]"};
    for (size_t i = 0; i < ARRAY_COUNT(cases); i++) {
        json_t *value = json_from(cases[i]);
        uint64_t number;
        cr_expect_not(keys_whole(value, &number), "%s", cases[i]);
        json_decref(value);
    }
}

Test(keys, any_bytes_become_a_json_string) {
    json_t *text = keys_text("\xff\n\xc3\xa9");
    cr_assert_str_eq(json_string_value(text), "\\xff\\x0a\xc3\xa9");
    json_decref(text);
}

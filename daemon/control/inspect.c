/* The "inspect" request: describes a spec's data without opening a stream. */
#include "daemon/control/requests.h"

int request_open_data(const json_t *request, struct open_context *context, struct dataset **out,
                      struct error *err) {
    const json_t *spec = json_object_get(request, "spec");
    if (spec_check_keys(spec, err))
        return err->code;
    const json_t *data = json_object_get(spec, "data");
    if (!data)
        return error_set(err, -EINVAL, "the spec has no \"data\"; name the files to read there");
    return dataset_open(data, "data", context, out, err);
}

json_t *request_inspect(const json_t *request, struct open_context *context, struct error *err) {
    struct dataset *dataset = NULL;
    json_t *reply = request_open_data(request, context, &dataset, err) ? NULL : dataset_describe(dataset);
    dataset_close(dataset);
    return reply;
}

/* Memory: keeps a ring mapped, and hands parts of it to frameworks as DLPack capsules. */
#include "python/native/native.h"

#include <stdatomic.h>

/* DLPack's DLManagedTensor, the unversioned kind that every framework takes. */
struct managed_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
    void *context;
    void (*deleter)(struct managed_tensor *);
};
_Static_assert(sizeof(struct managed_tensor) == 64, "DLPack fixes this layout");

static const char capsule_name[] = "dltensor";

/* Frameworks call a deleter on any thread, without the GIL and even after Python has ended. So what a
 * tensor holds is counted apart from Python's objects. */
struct keeper {
    loaderd_ring *ring;
    bool lent;              /* Written under the GIL by a holder of a reference, and read by the last one. */
    atomic_uint references; /* Each decrement pairs with the last. */
};

struct memory {
    PyObject base;
    struct keeper *keeper;
};

struct export {
    struct managed_tensor tensor;
    int64_t sizes[]; /* The shape, then the strides. */
};

static PyTypeObject *memory_type;

static void keeper_drop(struct keeper *keeper) {
    if (!keeper || atomic_fetch_sub(&keeper->references, 1) > 1)
        return;
    loaderd_ring_drop(keeper->ring, keeper->lent);
    free(keeper);
}

PyObject *memory_create(const loaderd_batch *batch) {
    struct memory *self = (struct memory *)PyType_GenericAlloc(memory_type, 0);
    if (!self)
        return NULL;
    self->keeper = calloc(1, sizeof *self->keeper);
    if (!self->keeper) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->keeper->ring = loaderd_ring_keep(batch);
    atomic_init(&self->keeper->references, 1);
    return (PyObject *)self;
}

static void memory_dealloc(PyObject *self) {
    keeper_drop(((struct memory *)self)->keeper);
    object_free(self);
}

static void export_delete(struct managed_tensor *tensor) {
    keeper_drop(tensor->context);
    free(tensor);
}

/* A consumer renames the capsule when it takes the tensor over. */
static void capsule_destroy(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, capsule_name))
        export_delete(PyCapsule_GetPointer(capsule, capsule_name));
}

static struct export *export_create(const struct managed_tensor *tensor, const int64_t *shape) {
    size_t ndim = (size_t)tensor->ndim;
    struct export *export = malloc(sizeof *export + 2 * ndim * sizeof export->sizes[0]);
    if (!export)
        return NULL;
    export->tensor = *tensor;
    export->tensor.shape = memcpy(export->sizes, shape, ndim * sizeof shape[0]);
    export->tensor.strides = export->sizes + ndim;
    int64_t stride = 1;
    for (size_t i = ndim; i-- > 0;) {
        export->tensor.strides[i] = stride;
        stride *= shape[i] ? shape[i] : 1;
    }
    atomic_fetch_add(&((struct keeper *)tensor->context)->references, 1);
    return export;
}

static PyObject *memory_capsule(PyObject *self, PyObject *args) {
    struct managed_tensor tensor = {
        .type_lanes = 1, .context = ((struct memory *)self)->keeper, .deleter = export_delete};
    PyObject *address, *sizes;
    if (!PyArg_ParseTuple(args, "(ii)O(bb)O!", &tensor.device_type, &tensor.device_id, &address,
                          &tensor.type_code, &tensor.type_bits, &PyTuple_Type, &sizes))
        return NULL;
    int64_t shape[NATIVE_MAX_DIMS];
    tensor.data = PyLong_AsVoidPtr(address);
    tensor.ndim = shape_read(sizes, shape);
    if (tensor.ndim < 0)
        return NULL;
    struct export *export = export_create(&tensor, shape);
    if (!export)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(export, capsule_name, capsule_destroy);
    if (!capsule)
        export_delete(&export->tensor);
    return capsule;
}

static PyObject *memory_mark_lent(PyObject *self, PyObject *Py_UNUSED(args)) {
    ((struct memory *)self)->keeper->lent = true;
    Py_RETURN_NONE;
}

static PyObject *memory_key(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromVoidPtr(((struct memory *)self)->keeper->ring);
}

int memory_init(PyObject *module) {
    static PyMethodDef methods[] = {
        {"capsule", memory_capsule, METH_VARARGS, NULL},
        {"mark_lent", memory_mark_lent, METH_NOARGS, NULL},
        {0},
    };
    static PyGetSetDef attributes[] = {{.name = "key", .get = memory_key}, {0}};
    PyType_Slot slots[] = {
        {Py_tp_dealloc, memory_dealloc}, {Py_tp_methods, methods}, {Py_tp_getset, attributes}, {0}};
    PyType_Spec spec = {"loaderd._native.Memory", sizeof(struct memory), 0, NATIVE_TYPE_FLAGS, slots};
    return type_add(module, &spec, &memory_type);
}

// The fast path for allocating and freeing a CuPy array. In Python it would take several times as long as
// CuPy's own pool does. Unusual cases go to a method of Pool (_cupy_pool.py) or of Memory (_cupy_memory.py).
//
// The GIL is released around alloc and free_quickly, to avoid a deadlock. Such a call may wait for the device,
// or for a thread that is waiting for the device, while the device waits for a stream callback that needs the
// GIL. Getting the GIL back can take milliseconds beside a busy thread, so try_alloc and try_free, which never
// wait, are tried first with the GIL held.
#include <sys/types.h>

#include "gpumem.h"

// These declarations are from Python's stable ABI. Python.h is not included, because its macros depend on the
// layout of an object, which differs in free-threaded builds. So one binary serves every Python, and needs no
// Python headers to build. .ci/python checks the declarations against Python.h.
#ifndef Py_PYTHON_H
typedef struct PyObject PyObject;
typedef struct PyTypeObject PyTypeObject;
typedef struct PyThreadState PyThreadState;
typedef PyObject *(*PyCFunction)(PyObject *, PyObject *);
typedef struct PyMethodDef {
  const char *name;
  PyCFunction function;
  int flags;
  const char *doc;
} PyMethodDef;
enum { METH_KEYWORDS = 2, METH_NOARGS = 4, METH_FASTCALL = 0x80 };
#endif
extern PyObject *PyExc_TypeError;
void Py_IncRef(PyObject *), Py_DecRef(PyObject *), PyErr_Clear(void), PyObject_GC_UnTrack(void *);
PyObject *PyErr_Occurred(void), *PyErr_Format(PyObject *, const char *, ...), *Py_BuildValue(const char *, ...);
PyObject *PyObject_CallNoArgs(PyObject *), *PyObject_CallFunctionObjArgs(PyObject *, ...);
PyObject *PyObject_CallMethod(PyObject *, const char *, const char *, ...), *PyObject_GetAttr(PyObject *, PyObject *);
PyObject *PyDict_GetItem(PyObject *, PyObject *), *PyDict_GetItemString(PyObject *, const char *), *PyTuple_GetItem(PyObject *, ssize_t);
PyObject *PyUnicode_InternFromString(const char *), *PyDescr_NewMethod(PyTypeObject *, PyMethodDef *), *PyThreadState_GetDict(void);
ssize_t PyTuple_Size(PyObject *), PyDict_Size(PyObject *), PyLong_AsSsize_t(PyObject *);
int PyDict_SetItem(PyObject *, PyObject *, PyObject *), PyUnicode_CompareWithASCIIString(PyObject *, const char *);
PyThreadState *PyEval_SaveThread(void);
void PyEval_RestoreThread(PyThreadState *);

// These are set before the first allocation. The objects are never released, since arrays can outlive modules.
static PyObject *get_device, *get_stream, *get_hooks, *pool_ids, *memory_class, *pointer_class, *zero, *ptr_name, *hooks_key;
static ssize_t fields_offset, huge, default_stream;
static __typeof__(((gpumem_api *)0)->alloc) alloc;
static __typeof__(((gpumem_api *)0)->alloc_spilling) alloc_spilling;
static __typeof__(((gpumem_api *)0)->free_quickly) free_quickly;
static __typeof__(((gpumem_api *)0)->try_alloc) try_alloc;
static __typeof__(((gpumem_api *)0)->try_free) try_free;

// The fields of CuPy's BaseMemory, which this file writes directly. Setting them as attributes would add a
// quarter to the time.
typedef struct {
  void *ptr;
  size_t size;
  int device_id;
} memory_fields;

static memory_fields *fields_of(PyObject *memory) { return (memory_fields *)((char *)memory + fields_offset); }

// Reports whether a call succeeded, and drops its result.
static int succeeded(PyObject *result) {
  Py_DecRef(result);
  return result != NULL;
}

// Returns 1 if this thread has entered a CuPy memory hook, 0 if not, and -1 with an exception. CuPy keeps one
// dictionary of hooks for a thread's whole life. Asking CuPy for that dictionary is slow, so it is cached in
// Python's thread state.
static int has_hooks(void) {
  PyObject *thread = PyThreadState_GetDict(), *hooks = thread ? PyDict_GetItem(thread, hooks_key) : NULL;
  if (hooks) return PyDict_Size(hooks) > 0;
  hooks = PyObject_CallNoArgs(get_hooks);
  int any = !hooks || (thread && PyDict_SetItem(thread, hooks_key, hooks)) ? -1 : PyDict_Size(hooks) > 0;
  Py_DecRef(hooks);
  return any;
}

// Converts a CuPy stream's pointer to a gpumem_stream.
gpumem_stream gpumem_cupy_describe(uintptr_t ptr, int32_t device) {
  enum { legacy_stream = 1 };
  uintptr_t handle = ptr ? ptr : (uintptr_t)default_stream;
  // CuPy destroys a stream as soon as nothing refers to it, so every stream but the legacy one is fleeting.
  return (gpumem_stream){handle, device, GPUMEM_STREAM_UNDECLARED_USES | (handle == legacy_stream ? 0 : GPUMEM_STREAM_FLEETING)};
}

// Makes one attempt to allocate the buffer of an empty Memory, on the current stream. named is the id of a
// gpumem.Pool, or 0 for CuPy's pool. The buffer may spill to the host only if site is set. Returns a status, or
// -1 with an exception.
int gpumem_cupy_fill(PyObject *pool, PyObject *memory, gpumem_pool named, const char *site) {
  int status = -1;
  PyObject *device = PyObject_CallNoArgs(get_device), *id = NULL, *stream = NULL, *ptr = NULL;
  if (device && !(id = PyDict_GetItem(pool_ids, device)) && succeeded(PyObject_CallMethod(pool, "_open", NULL)))
    id = PyDict_GetItem(pool_ids, device);
  if (id && (stream = PyObject_CallFunctionObjArgs(get_stream, device, NULL)) && (ptr = PyObject_GetAttr(stream, ptr_name))) {
    memory_fields *fields = fields_of(memory);
    fields->device_id = PyLong_AsSsize_t(device);
    gpumem_pool from = named ? named : (gpumem_pool)PyLong_AsSsize_t(id);
    gpumem_stream on = gpumem_cupy_describe(PyLong_AsSsize_t(ptr), fields->device_id);
    if (!PyErr_Occurred()) status = GPUMEM_OK;
    if (status == GPUMEM_OK && !(fields->ptr = try_alloc(on, fields->size, from))) {
      PyThreadState *thread = PyEval_SaveThread();
      on.flags |= GPUMEM_STREAM_ASK_BEFORE_SPILL;
      status = site ? alloc_spilling(on, fields->size, from, 0, site, &fields->ptr) : alloc(on, fields->size, from, 0, &fields->ptr);
      PyEval_RestoreThread(thread);
    }
  }
  Py_DecRef(ptr), Py_DecRef(stream), Py_DecRef(device);
  return status;
}

// Returns an empty Memory for a request. Both CuPy and gpumem round sizes up to 512.
PyObject *gpumem_cupy_new_memory(ssize_t size) {
  enum { step = 512 };
  PyObject *memory = PyObject_CallNoArgs(memory_class);
  if (!memory) return NULL;
  // Hide the object from Python's garbage collector, which finalizes the objects of a reference cycle in any
  // order. It could free this buffer and then run another object's __del__, which still reads the array.
  PyObject_GC_UnTrack(memory);
  fields_of(memory)->size = (size + step - 1) & -step;
  return memory;
}

static PyObject *pool_malloc(PyObject *pool, PyObject *const *arguments, ssize_t positional, PyObject *keywords) {
  ssize_t named = keywords ? PyTuple_Size(keywords) : 0;
  if (positional + named != 1 || (named && PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, 0), "size")))
    return PyErr_Format(PyExc_TypeError, "malloc takes one argument, size");
  ssize_t size = PyLong_AsSsize_t(arguments[0]);
  if (size <= 0 || size >= huge || has_hooks()) {
    PyErr_Clear(); // _malloc_slowly converts the size again, and raises the error if there is one
    return PyObject_CallMethod(pool, "_malloc_slowly", "(O)", arguments[0]);
  }
  PyObject *memory = gpumem_cupy_new_memory(size);
  int status = memory ? gpumem_cupy_fill(pool, memory, 0, NULL) : -1;
  int filled = status == GPUMEM_OK || (status > 0 && succeeded(PyObject_CallMethod(pool, "_recover", "Oi", memory, status)));
  PyObject *pointer = filled ? PyObject_CallFunctionObjArgs(pointer_class, memory, zero, NULL) : NULL;
  Py_DecRef(memory);
  return pointer;
}

static PyObject *memory_free(PyObject *memory, PyObject *unused) {
  void *address = fields_of(memory)->ptr;
  if (address) {
    int hooks = has_hooks();
    if (hooks < 0) PyErr_Clear(); // the buffer must be freed all the same
    fields_of(memory)->ptr = NULL;
    if (hooks > 0) return PyObject_CallMethod(memory, "_free_with_hooks", "n", (ssize_t)address);
    if (!try_free(address)) {
      PyThreadState *thread = PyEval_SaveThread();
      free_quickly(address);
      PyEval_RestoreThread(thread);
    }
  }
  return Py_BuildValue(""); // None
}

// Takes the objects and numbers that this file needs from a dictionary, and returns the methods Pool.malloc and
// Memory.free.
PyObject *gpumem_cupy_bind(PyObject *names) {
  static PyMethodDef malloc_method = {"malloc", (PyCFunction)pool_malloc, METH_FASTCALL | METH_KEYWORDS,
                                      "malloc($self, size)\n--\n\nAllocates for the current stream."};
  static PyMethodDef free_method = {"free", memory_free, METH_NOARGS, "Gives the buffer back now. A second call does nothing."};
  Py_IncRef(names);
#define OBJECT(name) name = PyDict_GetItemString(names, #name)
#define NUMBER(name) name = PyLong_AsSsize_t(PyDict_GetItemString(names, #name))
  PyObject *OBJECT(pool_class);
  OBJECT(get_device), OBJECT(get_stream), OBJECT(get_hooks), OBJECT(pool_ids), OBJECT(memory_class), OBJECT(pointer_class);
  NUMBER(fields_offset), NUMBER(huge), NUMBER(default_stream);
  zero = Py_BuildValue("i", 0);
  ptr_name = PyUnicode_InternFromString("ptr");
  hooks_key = PyUnicode_InternFromString("gpumem.cupy_hooks");
  return Py_BuildValue("NN", PyDescr_NewMethod((PyTypeObject *)pool_class, &malloc_method),
                       PyDescr_NewMethod((PyTypeObject *)memory_class, &free_method));
}

// Saves the functions of gpumem's table that this file calls. It is called once the library has started.
void gpumem_cupy_connect(void *table_alloc, void *table_alloc_spilling, void *table_free_quickly, void *table_try_alloc, void *table_try_free) {
  alloc = table_alloc, alloc_spilling = table_alloc_spilling, free_quickly = table_free_quickly, try_alloc = table_try_alloc, try_free = table_try_free;
}

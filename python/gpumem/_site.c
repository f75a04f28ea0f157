// Says which line of the Python program is allocating, for a buffer that is about to spill.
//
// This is in C because it runs inside a PyTorch operator, where no Python exception can be raised. Running
// Python code there would run the pending signal handlers and lose what they raise, such as KeyboardInterrupt.
// Reading the frames from C runs no handler.
#include <stdio.h>
#include <string.h>
#include <sys/types.h>

// These are from Python's stable ABI, as in _cupy_native.c.
#ifndef Py_PYTHON_H
typedef struct PyObject PyObject;
typedef struct PyFrameObject PyFrameObject;
typedef int PyGILState_STATE;
#endif
PyGILState_STATE PyGILState_Ensure(void);
void PyGILState_Release(PyGILState_STATE), Py_IncRef(PyObject *), Py_DecRef(PyObject *), PyErr_Clear(void);
PyFrameObject *PyEval_GetFrame(void);
PyObject *PyObject_GetAttrString(PyObject *, const char *), *PyDict_GetItemString(PyObject *, const char *);
const char *PyUnicode_AsUTF8AndSize(PyObject *, ssize_t *);
int PyFrame_GetLineNumber(PyFrameObject *);

static PyObject *attribute(PyObject *of, const char *name) { return of ? PyObject_GetAttrString(of, name) : NULL; }

static const char *text_of(PyObject *string) {
  const char *text = string ? PyUnicode_AsUTF8AndSize(string, NULL) : NULL;
  PyErr_Clear();
  return text ? text : "?";
}

static int is_library(const char *module) {
  char package[16];
  snprintf(package, sizeof package, " %.*s ", (int)strcspn(module, "."), module);
  return strstr(" gpumem torch cupy cupyx ", package) != NULL;
}

void gpumem_write_site(char *text, size_t room) {
  snprintf(text, room, "no line of the program, as in a backward pass");
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *frame = (PyObject *)PyEval_GetFrame();
  Py_IncRef(frame);
  for (PyObject *globals; (globals = attribute(frame, "f_globals"));) { // the outermost frame's f_back is None
    PyObject *code = attribute(frame, "f_code"), *file = attribute(code, "co_filename"), *name = attribute(code, "co_name"), *outer = NULL;
    if (is_library(text_of(PyDict_GetItemString(globals, "__name__"))))
      outer = attribute(frame, "f_back");
    else
      snprintf(text, room, "%s:%d in %s", text_of(file), PyFrame_GetLineNumber((PyFrameObject *)frame), text_of(name));
    Py_DecRef(name), Py_DecRef(file), Py_DecRef(code), Py_DecRef(globals), Py_DecRef(frame);
    frame = outer;
  }
  PyErr_Clear();
  Py_DecRef(frame);
  PyGILState_Release(state);
}

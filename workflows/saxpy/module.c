#define PY_SSIZE_T_CLEAN
#if __has_include(<Python.h>)
#include <Python.h>
#else
#include "stable_abi.h"
#endif

#include "kernel.h"

static PyObject *run_saxpy(PyObject *module, PyObject *arguments) {
  (void)module;
  float a;
  const char *x, *y;
  Py_ssize_t x_bytes, y_bytes;
  if (!PyArg_ParseTuple(arguments, "fy#y#", &a, &x, &x_bytes, &y, &y_bytes)) {
    return NULL;
  }
  if (x_bytes != y_bytes || x_bytes % sizeof(float) != 0) {
    PyErr_SetString(PyExc_ValueError, "x and y must contain the same number of floats");
    return NULL;
  }
  PyObject *result = PyBytes_FromStringAndSize(y, y_bytes);
  if (!result) {
    return NULL;
  }
  const char *error_message =
      saxpy_run(a, (const float *)x, (float *)PyBytes_AsString(result), x_bytes / sizeof(float));
  if (error_message) {
    Py_DecRef(result);
    PyErr_SetString(PyExc_RuntimeError, error_message);
    return NULL;
  }
  return result;
}

static PyObject *get_backend(PyObject *module, PyObject *unused) {
  (void)module, (void)unused;
  return PyUnicode_FromString(saxpy_backend());
}

static PyMethodDef methods[] = {
    {"run", run_saxpy, METH_VARARGS, "run(a, x, y): returns a * x + y for packed float32 bytes."},
    {"backend", get_backend, METH_NOARGS, "Returns the kernel's backend: cpu, cuda or rocm."},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "saxpy", .m_methods = methods};

PyMODINIT_FUNC PyInit_saxpy(void) { return PyModule_Create(&definition); }

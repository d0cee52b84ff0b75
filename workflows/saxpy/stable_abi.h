/* The subset of Python's stable ABI that module.c uses, for hosts without Python's headers. */
#pragma once
#include <sys/types.h>

typedef ssize_t Py_ssize_t;
typedef struct { Py_ssize_t references; void *type; } PyObject;
typedef struct {
  const char *ml_name;
  PyObject *(*ml_meth)(PyObject *, PyObject *);
  int ml_flags;
  const char *ml_doc;
} PyMethodDef;
typedef struct {
  struct { PyObject object; void *init; Py_ssize_t index; PyObject *copy; } m_base;
  const char *m_name, *m_doc;
  Py_ssize_t m_size;
  PyMethodDef *m_methods;
  void *m_slots, *m_traverse, *m_clear, *m_free;
} PyModuleDef;

#define METH_VARARGS 1
#define METH_NOARGS 4
#define PyModuleDef_HEAD_INIT {{1, NULL}, NULL, 0, NULL}
#define PyMODINIT_FUNC PyObject *
#define PyModule_Create(definition) PyModule_Create2(definition, 3)
#define PyArg_ParseTuple _PyArg_ParseTuple_SizeT

extern PyObject *PyExc_RuntimeError, *PyExc_ValueError;
int PyArg_ParseTuple(PyObject *, const char *, ...);
char *PyBytes_AsString(PyObject *);
PyObject *PyBytes_FromStringAndSize(const char *, Py_ssize_t);
void PyErr_SetString(PyObject *, const char *);
PyObject *PyModule_Create2(PyModuleDef *, int);
PyObject *PyUnicode_FromString(const char *);
void Py_DecRef(PyObject *);

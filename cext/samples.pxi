# Direct access to arrays of samples. For one packet, a typed memoryview costs more than the computation.

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBuffer_Release, PyObject_GetBuffer

cdef enum:
    RATE = 8000


cdef inline long get_sample_buffer(samples, const float **data) except -1:
    """Set `data` to the array's buffer and return the sample count. The caller must keep the array alive."""
    cdef Py_buffer view
    PyObject_GetBuffer(samples, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
    cdef bint is_float32 = view.format[0] == b"f"
    cdef long count = view.len // sizeof(float)
    data[0] = <const float *>view.buf
    PyBuffer_Release(&view)
    if not is_float32:
        raise TypeError("samples must be an array of float32")
    return count


cdef inline float compute_energy(const float *x, long count) noexcept nogil:
    """Return the sum of squares. Eight partial sums allow the compiler to vectorise the loop."""
    cdef float sums[8]
    cdef long i, lane, vector_end = count - count % 8
    sums[:] = [0, 0, 0, 0, 0, 0, 0, 0]
    for i in range(0, vector_end, 8):
        for lane in range(8):
            sums[lane] += x[i + lane] * x[i + lane]
    for i in range(vector_end, count):
        sums[0] += x[i] * x[i]
    return sums[0] + sums[1] + sums[2] + sums[3] + sums[4] + sums[5] + sums[6] + sums[7]

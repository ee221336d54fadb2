// Faiss calls OpenMP, BLAS and LAPACK. Linked as usual, they would act on every run as they load:
// OpenBLAS starts a thread per core, and under OMP_PROC_BIND the OpenMP runtime pins the process to
// one core. So the program defines the functions that Faiss needs, and passes each call on to a
// library that is loaded when the first index is made.

#include "retrieval/index/late_linking.h"

#include "base/error.h"
#include "base/shared_library.h"

namespace bevatron::retrieval {
namespace {

SharedLibrary load(const char* name, const char* package) {
  try {
    return {name};
  } catch (const Error& error) {
    fail("retrieval needs {} ({}); on Debian, install {}", name, error.what(), package);
  }
}

SharedLibrary openmp() { return load("libgomp.so.1", "libgomp1"); }
SharedLibrary blas() { return load("libblas.so.3", "libopenblas0-openmp"); }
SharedLibrary lapack() { return load("liblapack.so.3", "libopenblas0-openmp"); }

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses,readability-identifier-naming)
#define FORWARD(library, Result, name, parameters, arguments)                 \
  extern "C" [[gnu::visibility("hidden")]] Result name parameters {           \
    static auto* const target = library().function<Result parameters>(#name); \
    return target arguments;                                                  \
  }

using Body = void (*)(void*);
FORWARD(openmp, void, GOMP_parallel, (Body a, void* b, unsigned c, unsigned d), (a, b, c, d))
FORWARD(openmp, void, GOMP_barrier, (), ())
FORWARD(openmp, bool, GOMP_single_start, (), ())
FORWARD(openmp, void, GOMP_atomic_start, (), ())
FORWARD(openmp, void, GOMP_atomic_end, (), ())
FORWARD(openmp, void, GOMP_critical_start, (), ())
FORWARD(openmp, void, GOMP_critical_end, (), ())
FORWARD(openmp, bool, GOMP_loop_nonmonotonic_dynamic_start,
        (long a, long b, long c, long d, long* e, long* f), (a, b, c, d, e, f))
FORWARD(openmp, bool, GOMP_loop_nonmonotonic_dynamic_next, (long* a, long* b), (a, b))
FORWARD(openmp, void, GOMP_loop_end, (), ())
FORWARD(openmp, void, GOMP_loop_end_nowait, (), ())
FORWARD(openmp, int, omp_get_max_threads, (), ())
FORWARD(openmp, int, omp_get_num_threads, (), ())
FORWARD(openmp, int, omp_get_thread_num, (), ())
FORWARD(openmp, int, omp_in_parallel, (), ())
FORWARD(openmp, int, omp_get_nested, (), ())
FORWARD(openmp, void, omp_set_nested, (int a), (a))
FORWARD(openmp, void, omp_set_num_threads, (int a), (a))
FORWARD(openmp, void, omp_init_lock, (void* a), (a))
FORWARD(openmp, void, omp_destroy_lock, (void* a), (a))
FORWARD(openmp, void, omp_set_lock, (void* a), (a))
FORWARD(openmp, void, omp_unset_lock, (void* a), (a))

// Fortran takes every argument by address, so only their number differs.
using P = void*;
#define PARAMETERS_6 P a, P b, P c, P d, P e, P f
#define PARAMETERS_8 PARAMETERS_6, P g, P h
#define PARAMETERS_9 PARAMETERS_8, P i
#define PARAMETERS_10 PARAMETERS_9, P j
#define PARAMETERS_13 PARAMETERS_10, P k, P l, P m
#define PARAMETERS_14 PARAMETERS_13, P n
#define ARGUMENTS_6 a, b, c, d, e, f
#define ARGUMENTS_8 ARGUMENTS_6, g, h
#define ARGUMENTS_9 ARGUMENTS_8, i
#define ARGUMENTS_10 ARGUMENTS_9, j
#define ARGUMENTS_13 ARGUMENTS_10, k, l, m
#define ARGUMENTS_14 ARGUMENTS_13, n
#define FORWARD_FORTRAN(library, name, count) \
  FORWARD(library, int, name, (PARAMETERS_##count), (ARGUMENTS_##count))

FORWARD_FORTRAN(blas, sgemm_, 13)
FORWARD_FORTRAN(blas, dgemm_, 13)
FORWARD_FORTRAN(blas, ssyrk_, 10)
FORWARD_FORTRAN(lapack, sgetrf_, 6)
FORWARD_FORTRAN(lapack, dgetrf_, 6)
FORWARD(lapack, int, sgetri_, (PARAMETERS_6, P g), (ARGUMENTS_6, g))
FORWARD(lapack, int, dgetri_, (PARAMETERS_6, P g), (ARGUMENTS_6, g))
FORWARD_FORTRAN(lapack, sgeqrf_, 8)
FORWARD_FORTRAN(lapack, sorgqr_, 9)
FORWARD_FORTRAN(lapack, dsyev_, 9)
FORWARD_FORTRAN(lapack, sgesvd_, 14)
FORWARD_FORTRAN(lapack, dgesvd_, 14)
FORWARD_FORTRAN(lapack, sgelsd_, 14)
// NOLINTEND(bugprone-macro-parentheses,readability-identifier-naming)

void load_faiss_libraries(int threads) {
  blas();
  lapack();
  omp_set_num_threads(threads > 0 ? threads : omp_get_max_threads());
}

}  // namespace bevatron::retrieval

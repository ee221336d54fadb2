#pragma once

namespace bevatron::retrieval {

/// Loads OpenMP, BLAS and LAPACK, or throws an Error that names the package to install. Call it
/// before Faiss, which cannot pass an exception out of its threads.
void load_faiss_libraries(int threads);

}  // namespace bevatron::retrieval

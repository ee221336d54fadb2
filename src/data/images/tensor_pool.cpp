#include "data/images/tensor_pool.h"

#include <list>
#include <mutex>

namespace bevatron {

/// Tensors move between the lists without allocating, so that giving one back cannot fail.
struct TensorPool::Shelf {
  std::mutex mutex;
  std::list<Tensor> idle;
  std::list<Tensor> lent;
};

TensorPool::TensorPool(DType dtype, Shape shape)
    : dtype_(dtype), shape_(shape), shelf_(std::make_shared<Shelf>()) {}

Tensor TensorPool::take() const {
  std::unique_lock lock(shelf_->mutex);
  if (shelf_->idle.empty()) shelf_->idle.push_front(Tensor::on_host(dtype_, shape_));
  const auto tensor = shelf_->idle.begin();
  shelf_->lent.splice(shelf_->lent.begin(), shelf_->idle, tensor);
  lock.unlock();
  const auto give_back = [shelf = shelf_, tensor](void* /*memory*/) {
    const std::scoped_lock returning(shelf->mutex);
    shelf->idle.splice(shelf->idle.begin(), shelf->lent, tensor);
  };
  return {std::shared_ptr<void>(tensor->address(), give_back), tensor->address(), dtype_, shape_};
}

}  // namespace bevatron

// A Window, and the two ways to get one.
#include "communicator/rank.hpp"
#include "text.hpp"

namespace kingpost {
namespace {

const detail::WindowState* reachable(const detail::WindowState* state) {
  if (state->peers.empty()) {
    throw Error(
        "window: its GPUs have no peer access, or KINGPOST_MEMORY is host, so no kernel can "
        "address a peer's share");
  }
  return state;
}

}  // namespace

Window::Window(std::shared_ptr<const detail::WindowState> state) : state_(std::move(state)) {}

void* Window::data() const { return state_->data; }
std::size_t Window::bytes() const { return state_->bytes; }
Device Window::device() const { return state_->device; }

Array Window::array(std::size_t count, DataType type, std::size_t offset) const {
  const std::size_t element_bytes = size_of(type);
  if (element_bytes == 0) detail::refuse<InvalidType>("window array: the type is unknown");
  if (offset % element_bytes != 0) {
    detail::refuse("window array: offset ", offset, " is no multiple of the ", element_bytes,
                   " bytes of ", name_of(type));
  }
  if (offset > bytes() || count > (bytes() - offset) / element_bytes) {
    detail::refuse("window array: ", count, " elements of ", name_of(type), " at offset ", offset,
                   " do not fit in the window's ", bytes(), " bytes");
  }
  return {state_->data + offset, count, type};
}

std::vector<void*> Window::peers() const { return reachable(state_.get())->peers; }

ConstArray Window::peer_table() const {
  return {reachable(state_.get())->table.get(), state_->peers.size(), DataType::int64};
}

WindowHandle Window::handle() const {
  return {reachable(state_.get())->table.get(), static_cast<int>(state_->peers.size())};
}

Window Communicator::window(std::size_t bytes) {
  const detail::Rank::Use engine(self());
  engine->group().throw_if_failed();
  return Window(engine->windows().create(bytes));
}

Window Communicator::adopt(std::span<void* const> peers, std::size_t bytes,
                           std::shared_ptr<void> owner) {
  const detail::Rank::Use engine(self());
  engine->group().throw_if_failed();
  return Window(engine->windows().adopt(peers, bytes, std::move(owner)));
}

}  // namespace kingpost

#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "engine/point_keeper.h"
#include "engine/task.h"
#include "engine/token_mask.h"
#include "forward/device_model.h"

namespace bellows {

/// Throws Error if the model can never run the request.
void check_request(const GenerationRequest& request, const DeviceModel& model);

/// Decides what each step holds. Requests start in order of arrival, once their prompt fits the pool. If the
/// pool runs out later, saved points go first, and then the last to start goes back to wait: parked as a
/// saved point or, with no room for that, to be read again.
class Scheduler {
 public:
  enum class Activity : uint8_t {
    Stepped,
    Waiting,  // for the archive: call again soon
    Idle,
  };

  Scheduler(DeviceModel& model, const TokenMask& mask, const ReuseOptions& reuse = {});
  ~Scheduler();
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;

  /// The request must pass check_request().
  void add(Submission submission);

  /// Runs one step, if there is work. A step that fails ends its own requests; DeviceLost is thrown on.
  Activity step();
  /// Like step(), but runs only a prompt step. Returns false if there was none to run.
  bool prefill_step();

  /// Saves what every request has read, as a cancel would.
  void save_all();
  /// Ends every request with this error. Does not touch the device.
  void fail_all(const std::string& error);

  [[nodiscard]] bool idle() const { return running_.empty() && waiting_.empty(); }
  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }

 private:
  /// A task's next `rows` rows.
  struct Share {
    Task* task;
    int rows;
  };

  void drop_ended();
  void admit();
  [[nodiscard]] bool fits(const Task& task) const;
  bool relieve_shortage();
  [[nodiscard]] bool has_rows(RowClass row_class) const;
  void share_prompt_step();
  void share_reply_step();
  void share_within_pool(RowClass row_class);
  void run(RowClass row_class);
  void run_shares(RowClass row_class);
  void audit() const;

  DeviceModel& model_;
  TokenMask mask_;
  PointKeeper keeper_;
  std::deque<std::unique_ptr<Task>> waiting_;   // oldest first
  std::vector<std::unique_ptr<Task>> running_;  // in order of starting
  int reply_turns_ = 0;                         // reply steps that go before the next prompt step
  std::vector<Share> shares_;                   // of the step being made
  Batch batch_;
};

}  // namespace bellows

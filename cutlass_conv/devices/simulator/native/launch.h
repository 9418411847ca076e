// What a launch gives back. `runtime.py` has a twin of Report.
#pragma once

#include "machine.h"

namespace simulator {

struct Report {
  Counters counters;
  u32 block[3], thread, line;  // of the first fault
  char text[sizeof(Fault::text)];
};

// Says whether the launch ran to its end with no fault.
bool run_launch(const Context& context, Report& report);

}  // namespace simulator

// Shortens a timetable by moving its tasks into the gaps between others.
#pragma once

#include "parallel/schedule/search/task_graph.h"

namespace deeppipe {

// Each takes the tasks in turn, from one end of the step, and moves each as far towards that end
// as its dependencies, a gap and the caps allow. Neither lengthens the step. Pushing late and then
// early often shortens it, because the second pass meets the tasks in order of urgency.
Timetable PushEarly(const TaskGraph& graph, const Timetable& timetable);
Timetable PushLate(const TaskGraph& graph, const Timetable& timetable);

}  // namespace deeppipe

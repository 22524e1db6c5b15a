// Writes a study's table, page and plots into its folder, and keeps a copy of any that was edited.
#pragma once

#include "study/sweep/study_folder.h"

namespace deeppipe {

// Throws UserError if a file of the user's has the name of one of those.
void RequireRoomForReport(const StudyFolder& out, const StudyPoints& listed);

// It first loads what other parts of the study have finished.
void Publish(const StudyFolder& out, StudyPoints& listed);

}  // namespace deeppipe

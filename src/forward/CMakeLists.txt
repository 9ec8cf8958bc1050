bellows_room(forward
  SOURCES
    batch.cpp context_ids.cpp device_model.cpp rank_model.cpp retriever.cpp step_writer.cpp text_pass.cpp
    warm_tables.cpp weight_stream.cpp weights.cpp
    drafts/draft_models.cpp drafts/draft_setting.cpp drafts/drafter_pass.cpp drafts/mtp_pass.cpp
  ROOMS memory)

add_subdirectory(experts)
add_subdirectory(vision)

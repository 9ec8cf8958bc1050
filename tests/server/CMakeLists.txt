bellows_test(server
  SOURCES api_reply_test.cpp api_request_test.cpp http_test.cpp test_client.cpp
  LIBRARIES bellows_server)

# Written by raydecode, version 1.
{
 "configs": [
  {
   "config_name": "default",
   "data_files": "part-*",
   "description": "Extraction 94eb0ec18123",
   "features": [
    {
     "name": "uri",
     "dtype": "string"
    },
    {
     "name": "label",
     "dtype": "string"
    },
    {
     "name": "row_id",
     "dtype": "int64"
    },
    {
     "name": "sample_index",
     "dtype": "int64"
    },
    {
     "name": "clip_frame_index",
     "list": {
      "dtype": "int64"
     },
     "length": 3
    },
    {
     "name": "clip_frame_time",
     "list": {
      "dtype": "double"
     },
     "length": 3
    },
    {
     "name": "clip_is_pad",
     "list": {
      "dtype": "bool"
     },
     "length": 3
    },
    {
     "name": "clip",
     "list": {
      "dtype": "uint8"
     },
     "length": 2304
    }
   ]
  }
 ]
}
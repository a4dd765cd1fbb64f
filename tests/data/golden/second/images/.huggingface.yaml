# Written by raydecode, version 1.
{
 "configs": [
  {
   "config_name": "default",
   "data_files": [
    "metadata.parquet",
    "images/**"
   ],
   "description": "Extraction 7ef19ae316fc"
  }
 ]
}